"""A gate's report: its fields, its words, and its folder in the run."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rftkit.evaluation.noninferiority import MOST_TASKS, Verdict
from rftkit.evaluation.scorecard import table_lines
from rftkit.evaluation.statistics import Estimate
from rftkit.files import replacing
from rftkit.rollouts.agent_metrics import PREFIX
from rftkit.rollouts.failures import describe_counts
from rftkit.store.database import FILE_NAME

FOLDER, _REPORT_FILE = "gates", "report.json"
POLICY_STEP, BASELINE_STEP = 0, 1
"""The steps under which a sampler's store, which a report keeps, has each model's rollouts."""

_MOST_ROWS = 10


@dataclass(frozen=True)
class Side:
    """One model's results. Tokens are means for a rollout, and seconds are a rollout's."""

    source: str
    reward: float
    success: float | None
    prompt_tokens: float
    completion_tokens: float
    median_seconds: float
    p95_seconds: float
    metrics: dict[str, float]
    misses: dict[str, int]
    environment_failures: dict[str, int]


@dataclass(frozen=True)
class TaskResult:
    """Each model's mean reward on the task at position `number`."""

    number: int
    prompt: str
    tuned: float
    production: float


@dataclass(frozen=True)
class Slice:
    """Each model's mean reward on the tasks that have `value` in `column`."""

    column: str
    value: str
    tasks: int
    tuned: float
    production: float


@dataclass(frozen=True)
class GateReport:
    """`tasks` are those that both models finished, the worst for the tuned one first.

    `lost` counts the others. If it is `judged`, rewards are shares of wins against the other model.
    """

    verdict: Verdict
    margin: float
    difference: Estimate
    more_tasks: int | None
    lost: int
    too_many_lost: bool
    judged: bool
    split: str
    step: int
    policy_step: int
    made_at: float
    tuned: Side
    production: Side
    slices: list[Slice]
    tasks: list[TaskResult]
    warnings: list[str]

    @property
    def sentence(self) -> str:
        """The verdict and its evidence. It names no task, so a model card can quote it."""
        found, measure = self.difference, "win rate over one half" if self.judged else "reward"
        claim = f"no more than {self.margin:g} worse than {self.production.source}"
        outcome = {
            "pass": f"Pass: the tuned model is {claim}.",
            "fail": f"Fail: the tuned model is {claim.removeprefix('no ')}.",
            "undecided": f"Undecided whether the tuned model is {claim}.",
        }[self.verdict]
        return (
            f"{outcome} The difference in {measure} is {found.mean:+.3f} on {found.tasks:,} "
            f"{self.split} tasks, with one-sided 95% bounds of {found.low:+.3f} and "
            f"{found.high:+.3f}.{self._remedy}"
        )

    @property
    def _remedy(self) -> str:
        if self.too_many_lost:
            return (
                f" {self.lost:,} more were lost to failures, which is too many. Mend those first."
            )
        if self.verdict != "undecided":
            return ""
        if self.more_tasks is None:
            return f" It is so near the margin that {MOST_TASKS:,} tasks would not decide."
        return f" About {self.more_tasks:,} more tasks like these would decide."

    def __str__(self) -> str:
        worse = [each for each in self.tasks if each.tuned < each.production]
        better = sum(each.tuned > each.production for each in self.tasks)
        lines = [*table_lines(row for row in self._rows() if any(row[1:])), ""]
        if self.slices:
            rows = [
                [f"{s.column} = {s.value}", f"{s.tasks:,}", f"{s.tuned:.3f}", f"{s.production:.3f}"]
                for s in self.slices
            ]
            lines += [*table_lines([["", "tasks", "tuned", "production"], *rows]), ""]
        lines.append(f"Tasks: {len(worse):,} worse and {better:,} better of {len(self.tasks):,}.")
        lines += [
            f"  {each.production:.3g} to {each.tuned:.3g}: {each.prompt[:80]!r}"
            for each in worse[:_MOST_ROWS]
        ]
        return "\n".join([*lines, "", *(f"warning: {w}" for w in self.warnings), self.sentence])

    def _rows(self) -> list[list[str]]:
        sides = self.tuned, self.production
        names = sorted({name for side in sides for name in side.metrics})
        return [
            ["", "tuned", "production"],
            ["win rate" if self.judged else "reward", *(f"{s.reward:.3f}" for s in sides)],
            ["pass@1", *("" if s.success is None else f"{s.success:.1%}" for s in sides)],
            *(
                [
                    PREFIX + name,
                    *(f"{s.metrics[name]:.4g}" if name in s.metrics else "" for s in sides),
                ]
                for name in names
            ),
            ["prompt tokens", *(f"{s.prompt_tokens:,.0f}" for s in sides)],
            ["completion tokens", *(f"{s.completion_tokens:,.0f}" for s in sides)],
            ["seconds, median", *(f"{s.median_seconds:.2f}" for s in sides)],
            ["seconds, 95th percentile", *(f"{s.p95_seconds:.2f}" for s in sides)],
            ["misses", *(describe_counts(s.misses) for s in sides)],
            ["environment", *(describe_counts(s.environment_failures) for s in sides)],
        ]


def save_report(report: GateReport, store: Path, run_dir: Path) -> Path:
    """Keep the report in the run, with the closed store that has its rollouts."""
    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(report.made_at))
    folder = run_dir / FOLDER / f"{stamp}-{int(report.made_at % 1 * 1000):03d}"
    folder.mkdir(parents=True)
    shutil.copyfile(store / FILE_NAME, folder / FILE_NAME)
    # Last, since a folder without it holds no report.
    with replacing(folder / _REPORT_FILE) as file:
        file.write(msgspec.json.encode(report))
    return folder


def saved_reports(run_dir: Path) -> dict[str, GateReport]:
    """A run's reports by their folders' names, oldest first. One that is unreadable is left out."""
    reports = {}
    for path in sorted(run_dir.glob(f"{FOLDER}/*/{_REPORT_FILE}")):
        try:
            reports[path.parent.name] = msgspec.json.decode(path.read_bytes(), type=GateReport)
        except (OSError, msgspec.MsgspecError):
            continue
    return reports
