"""What `rftkit eval` found, as data and as a table."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from statistics import fmean

from rich.console import Console
from rich.table import Table

from rftkit.console import one_line
from rftkit.evaluation.scoring import Outcome, Place, by_task, passes_of, task_means
from rftkit.evaluation.stages import StageGain
from rftkit.evaluation.statistics import Estimate, mean_of, pass_all, pass_at, rate_of
from rftkit.records import Json
from rftkit.rollouts.agent_metrics import PREFIX, described_mean
from rftkit.rollouts.failures import describe_counts, other_failures
from rftkit.sdk.payload import PRODUCTION


@dataclass(frozen=True)
class Score:
    """One model's results. `difference` and `win_rate` are against the base model."""

    name: str
    source: str
    rollouts: int
    failures: dict[str, int]
    reward: Estimate | None = None
    success: Estimate | None = None
    pass_at_k: dict[int, float] = field(default_factory=dict)
    pass_all_k: dict[int, float] = field(default_factory=dict)
    difference: Estimate | None = None
    win_rate: Estimate | None = None
    misses: dict[str, int] = field(default_factory=dict)
    environment_failures: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    metric_rollouts: dict[str, int] = field(default_factory=dict)


def by_reward(
    outcomes: Mapping[Place, Outcome], base: Mapping[Place, Outcome] | None, most: int
) -> Json:
    """The fields of a `Score` that follow from rewards. A task counts for the k that it has."""
    rewards = task_means({place: each.reward for place, each in outcomes.items()})
    passes = by_task(passes_of(outcomes)).values()
    theirs = task_means({place: each.reward for place, each in (base or {}).items()})
    sizes = sorted({most, *(2**power for power in range(most.bit_length()))})

    def chances(estimator: Callable[[int, int, int], float]) -> dict[int, float]:
        return {
            k: fmean(each)
            for k in sizes
            if (each := [estimator(k, len(p), int(sum(p))) for p in passes if len(p) >= k])
        }

    return {
        "reward": mean_of(list(rewards.values())),
        "success": rate_of([fmean(each) for each in passes]),
        "pass_at_k": chances(pass_at),
        "pass_all_k": chances(pass_all),
        "difference": mean_of([rewards[task] - theirs[task] for task in rewards if task in theirs]),
    }


@dataclass(frozen=True)
class Scorecard:
    """The scores of every model that was measured, which print as a table."""

    tasks: int
    samples: int
    temperature: float
    models: list[Score]
    stages: list[StageGain]

    def to_json(self) -> Json:
        return asdict(self)

    def __str__(self) -> str:
        has_production = any(score.name == PRODUCTION for score in self.models)
        exception = ", or for production at the agent's own" if has_production else ""
        lines = [
            f"{self.tasks} validation tasks, {self.samples} sample{'s' * (self.samples > 1)} each "
            f"at temperature {self.temperature:g}{exception}. Brackets hold 95% intervals.",
            "",
            *table_lines(row for row in self._rows() if any(row[1:])),
            "",
            *(f"{score.name}: {score.source}{_verdict(score)}" for score in self.models),
        ]
        if self.stages:
            lines += ["", *(gain.sentence for gain in self.stages)]
        return "\n".join(lines)

    def _rows(self) -> Iterable[list[str]]:
        models = self.models
        yield ["", *(score.name for score in models)]
        yield ["reward", *(shown(score.reward, ".3f") for score in models)]
        yield ["difference", *(shown(score.difference, "+.3f") for score in models)]
        yield ["win rate", *(shown(score.win_rate, ".1%") for score in models)]
        yield ["pass@1", *(shown(score.success, ".1%") for score in models)]
        for sign, rates in (
            ("@", [score.pass_at_k for score in models]),
            ("^", [score.pass_all_k for score in models]),
        ):
            for k in sorted({k for each in rates for k in each} - {1}):
                yield [f"pass{sign}{k}", *(f"{r[k]:.1%}" if k in r else "" for r in rates)]
        for name in sorted({name for score in models for name in score.metrics}):
            means = (described_mean(name, each.metrics, each.metric_rollouts) for each in models)
            yield [one_line(PREFIX + name), *means]
        yield ["rollouts", *(f"{s.rollouts} of {self.tasks * self.samples}" for s in models)]
        yield ["misses", *(describe_counts(score.misses) or "none" for score in models)]
        yield [
            "environment",
            *(describe_counts(score.environment_failures) or "none" for score in models),
        ]
        rest = (other_failures(s.failures, s.misses, s.environment_failures) for s in models)
        yield ["failed", *map(describe_counts, rest)]


def shown(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return ""
    interval = "" if estimate.low is None else f" [{estimate.low:{style}}, {estimate.high:{style}}]"
    return f"{estimate.mean:{style}}{interval}"


def table_lines(rows: Iterable[list[str]]) -> list[str]:
    table = Table.grid(padding=(0, 3))
    for row in rows:
        table.add_row(*row)
    # So wide that nothing wraps. Metrics are named by the agent, so their text is no markup.
    console = Console(width=10_000, markup=False, emoji=False)
    lines = console.render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def _verdict(score: Score) -> str:
    """For the outside model. A run's own are compared stage by stage."""
    if score.name != PRODUCTION:
        return ""
    estimate, level = (score.win_rate, 0.5) if score.win_rate else (score.difference, 0)
    if estimate is None:
        return ""
    if estimate.low is None or estimate.high is None or estimate.low <= level <= estimate.high:
        return " cannot be told from the base model on these tasks."
    return f" is {'better' if estimate.mean > level else 'worse'} than the base model."
