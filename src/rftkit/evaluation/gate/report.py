"""A gate's report: its fields, and its words."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from rftkit.console import one_line
from rftkit.evaluation.cost import Money
from rftkit.evaluation.gate.cascade_report import CascadeResult
from rftkit.evaluation.gate.noninferiority import MOST_TASKS, Verdict
from rftkit.evaluation.scorecard import shown, table_lines
from rftkit.evaluation.statistics import Estimate
from rftkit.records import Split, Task
from rftkit.rollouts.agent_metrics import PREFIX, described_mean
from rftkit.rollouts.failures import describe_counts

FORMAT = 2
"""Format 1, which has no such field, lacks the fields that have defaults here."""

_MOST_ROWS = 10
_PROMPT_CHARS = 280
_OF_FORMAT_1 = (
    "This gate is from rftkit 0.2.0, which held production to the tuned model's token limit. Run "
    "it again before you rely on it."
)


@dataclass(frozen=True)
class Side:
    """One model's results. Tokens are means for a rollout, and None if they were not reported.

    Seconds are those of the `timed_rollouts`, which ran one at a time.
    """

    source: str
    reward: float
    success: float | None
    prompt_tokens: float | None
    completion_tokens: float | None
    median_seconds: float | None
    p95_seconds: float | None
    metrics: dict[str, float]
    misses: dict[str, int]
    environment_failures: dict[str, int]
    timed_rollouts: int | None = None
    metric_rollouts: dict[str, int] = field(default_factory=dict)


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
    difference: Estimate | None = None

    @property
    def label(self) -> str:
        return one_line(f"{self.column} = {self.value}")


@dataclass(frozen=True)
class Fit:
    """The tuned model's success on tasks that it was trained on, and on the gate's."""

    trained_on: Estimate
    held_out: Estimate


@dataclass(frozen=True)
class Invocation:
    """The path of a gate's config, and those of its options that the report has no field for."""

    config: str = "rft.toml"
    options: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class GateReport:
    """`tasks` are those that both models finished, the worst for the tuned one first.

    `lost` counts the others, and `left_out` the tasks that were not run, by reason. If it is
    `judged`, rewards are shares of wins against the other model. `obstacles` say why there is no
    verdict, whatever the figures. With no task to run there are no figures. It `was_a_try` if it
    could have passed and did not. The ids tell whether two reports share their production and
    their rollouts. With a `cascade`, `tuned` is the small model with production behind it. It was
    at `endpoint`, if that is given. `cascade_hint` says whether one looks worth trying.
    """

    format: int = 1
    verdict: Verdict
    margin: float
    against: str = ""
    difference: Estimate | None = None
    more_tasks: int | None = None
    lost: int = 0
    too_many_lost: bool = False
    judged: bool = False
    split: Split
    step: int
    policy_step: int
    made_at: float
    tuned: Side | None = None
    production: Side | None = None
    slices: list[Slice] = field(default_factory=list)
    tasks: list[TaskResult] = field(default_factory=list)
    warnings: list[str]
    left_out: dict[str, int] = field(default_factory=dict)
    candidates: int = 1
    try_number: int = 1
    was_a_try: bool = False
    production_id: str = ""
    rollouts_id: str = ""
    obstacles: list[str] = field(default_factory=list)
    fit: Fit | None = None
    advice: list[str] = field(default_factory=list)
    endpoint: str = ""
    cascade: CascadeResult | None = None
    cascade_hint: str = ""
    money: Money | None = None
    invocation: Invocation | None = None

    @property
    def sentence(self) -> str:
        """The verdict and its evidence. It names no task, so a model card can quote it."""
        other = self.production.source if self.production else self.against
        gap = f"more than {self.margin:g} worse than {other}"
        ours = "the deployed model" if self.endpoint else "the tuned model"
        if self.cascade:
            ours += " with production behind it"
        outcome = {
            "pass": f"Pass: {ours} is no {gap}.",
            "fail": f"Fail: {ours} is {gap}.",
            "undecided": f"Undecided whether {ours} is no {gap}.",
        }[self.verdict]
        kept = self.cascade.sentence if self.cascade else ""
        parts = [outcome, self.evidence, kept, self.left_out_sentence, *self.remedies]
        return " ".join(filter(None, parts))

    @property
    def evidence(self) -> str:
        if (found := self.difference) is None:
            return ""
        measure = "win rate over one half" if self.judged else "reward"
        text = (
            f"The difference in {measure} is {found.mean:+.3f} on {found.tasks:,} {self.split} "
            f"tasks, with one-sided 95% bounds of {found.low:+.3f} and {found.high:+.3f}."
        )
        chances = []
        if self.candidates > 1:
            chances.append(f"{self.candidates} checkpoints that were validated on these tasks")
        if self.try_number > 1:
            chances.append(f"this being try {self.try_number} of the gate on them")
        if chances:
            text += f" The lower one allows for {', and for '.join(chances)}."
        return text

    @property
    def left_out_sentence(self) -> str:
        counts = [f"{count:,} that {reason}" for reason, count in self.left_out.items()]
        return f"Tasks left out: {'; '.join(counts)}." if counts else ""

    @property
    def remedies(self) -> list[str]:
        if self.format == 1:
            return [_OF_FORMAT_1]
        if self.obstacles or self.verdict != "undecided":
            return self.obstacles
        if self.more_tasks is None:
            remedies = [f"It is so near the margin that {MOST_TASKS:,} tasks would not decide."]
        elif self.more_tasks == 1:
            remedies = ["One more task like these would decide."]
        else:
            remedies = [f"About {self.more_tasks:,} more tasks like these would decide."]
        if self.candidates > 1 or self.was_a_try:
            remedies.append(
                "A set of tasks that are all new, as tasks.test, would need fewer in all."
            )
        return remedies

    def __str__(self) -> str:
        lines = self.cascade.curve_lines(self.money) if self.cascade else []
        if self.tuned and self.production:
            rows = self._figures(self.tuned, self.production)
            lines += [*table_lines(row for row in rows if any(row[1:])), ""]
            lines += self._slice_lines() + self._task_lines()
        lines += [f"warning: {warning}" for warning in self.warnings]
        lines.append(self.sentence)
        if self.cascade:
            lines += self.cascade.reason_lines()
        if self.money:
            lines.append(str(self.money))
        if self.cascade_hint:
            lines += ["", self.cascade_hint]
        if self.cascade and not self.endpoint:  # a server's variables are in the recommendation
            lines += self.cascade.trial_lines()
        if self.advice:
            lines += ["", "What to try:", *(f"- {each}" for each in self.advice)]
        return "\n".join(lines)

    @property
    def _ours(self) -> str:
        return "cascade" if self.cascade else "tuned"

    def _slice_lines(self) -> list[str]:
        if not self.slices:
            return []
        rows = [["", "tasks", self._ours, "production", "difference [95% interval]"]]
        for each in self.slices:
            figures = f"{each.tasks:,}", f"{each.tuned:.3f}", f"{each.production:.3f}"
            rows.append([each.label, *figures, shown(each.difference, "+.3f")])
        return [*table_lines(rows), ""]

    def _task_lines(self) -> list[str]:
        worse = [each for each in self.tasks if each.tuned < each.production]
        better = sum(each.tuned > each.production for each in self.tasks)
        lines = [f"Tasks: {len(worse):,} worse and {better:,} better of {len(self.tasks):,}."]
        for each in worse[:_MOST_ROWS]:
            lines.append(f"  {each.production:.3g} to {each.tuned:.3g}: {each.prompt[:80]!r}")
        return [*lines, ""]

    def _figures(self, *sides: Side) -> list[list[str]]:
        def row(title: str, read: Callable[[Side], float | None], style: str) -> list[str]:
            values = [read(side) for side in sides]
            unknown = "" if values == [None, None] else "unknown"
            return [title, *(unknown if v is None else format(v, style) for v in values)]

        def metric(name: str) -> list[str]:
            cells = (described_mean(name, s.metrics, s.metric_rollouts) for s in sides)
            return [one_line(PREFIX + name), *cells]

        return [
            ["", self._ours, "production"],
            row("win rate" if self.judged else "reward", lambda side: side.reward, ".3f"),
            row("pass@1", lambda side: side.success, ".1%"),
            *map(metric, sorted({name for side in sides for name in side.metrics})),
            row("prompt tokens", lambda side: side.prompt_tokens, ",.0f"),
            row("completion tokens", lambda side: side.completion_tokens, ",.0f"),
            row("seconds, median", lambda side: side.median_seconds, ".2f"),
            row("seconds, 95th percentile", lambda side: side.p95_seconds, ".2f"),
            row("rollouts timed alone", lambda side: side.timed_rollouts, ","),
            ["misses", *(describe_counts(side.misses) for side in sides)],
            ["environment", *(describe_counts(side.environment_failures) for side in sides)],
        ]


def prompt_of(task: Task) -> str:
    return cell_text(task.row.get("prompt", task.id))[:_PROMPT_CHARS]


def cell_text(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
