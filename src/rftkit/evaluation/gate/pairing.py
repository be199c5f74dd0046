"""Sets two models' rollouts side by side, task by task, and reaches the verdict."""

from dataclasses import dataclass, field, replace
from statistics import fmean

from rftkit.config.schema import Config
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.gate.noninferiority import Decision, decide
from rftkit.evaluation.measuring import Measured, may_not_have_answered
from rftkit.evaluation.scoring import (
    Place,
    Samples,
    comparing,
    floor_of,
    needs_judge,
    outcomes_of,
    passes_of,
    rewards_of,
    task_means,
)
from rftkit.evaluation.validation import wins
from rftkit.records import Json
from rftkit.rewards.judge.judge import Judge
from rftkit.rewards.success import threshold_for
from rftkit.rollouts.failures import explained
from rftkit.rollouts.outside.production import UNREADABLE


@dataclass(frozen=True)
class Paired:
    """Each model's reward at the places that it finished, which lie from `worst` to `best`.

    If it is `judged`, rewards are shares of wins, and there are no `successes`. Nor are there any
    without a `threshold`. `verdicts` are the judge's, by the rollout's id.
    """

    tuned: dict[Place, float]
    production: dict[Place, float]
    worst: float
    best: float
    judged: bool = False
    threshold: float | None = None
    successes: tuple[float, float] | None = None
    verdicts: dict[str, Json] = field(default_factory=dict)

    @property
    def means(self) -> dict[int, tuple[float, float]]:
        """The tuned model's and production's mean reward on each task that both finished."""
        ours, theirs = task_means(self.tuned), task_means(self.production)
        return {task: (ours[task], theirs[task]) for task in ours if task in theirs}

    @property
    def differences(self) -> dict[int, float]:
        """A win rate's is taken from one half, and so is half of the gap between the two."""
        return {task: (a - b) * self.scale for task, (a, b) in self.means.items()}

    @property
    def widest(self) -> float:
        return (self.best - self.worst) * self.scale

    @property
    def scale(self) -> float:
        return 0.5 if self.judged else 1.0

    def decide(self, margin: float, risk: float, next_risk: float) -> Decision:
        return decide(list(self.differences.values()), self.widest, margin, risk, next_risk)

    def completed(self, places: set[Place], favouring_tuned: bool) -> "Paired":
        """With each of `places` that a model lost taken to have gone one way."""
        ours, theirs = (self.best, self.worst) if favouring_tuned else (self.worst, self.best)
        return replace(
            self,
            tuned=dict.fromkeys(places, ours) | self.tuned,
            production=dict.fromkeys(places, theirs) | self.production,
        )


async def paired(
    tuned: Measured, production: Measured, config: Config, judge: Judge | None
) -> Paired:
    rules = comparing(config.rules)
    everything = [*tuned.samples.values(), *production.samples.values()]
    if all(map(rules.failure, production.samples.values())):
        # Anything would pass against it.
        raise RunError(
            explained(f"No rollout of {production.source} finished.", production.failures)
        )
    if not needs_judge(everything, rules) and may_not_have_answered(production.samples.values()):
        raise RunError(
            "Production earned nothing on any task, and none of its calls was recorded, so it may "
            "never have reached its model. Check that the agent has its key and address. A command "
            "gets those of an unusual provider only through agent.env."
        )
    if judge and needs_judge(everything, rules):
        won, _, verdicts = await wins(tuned.samples, _readable(production), judge, rules)
        lost = {place: 1 - share for place, share in won.items()}
        return Paired(won, lost, 0, 1, judged=True, verdicts=verdicts)
    floor = floor_of(everything, rules)
    threshold = threshold_for(config.eval.success_threshold, rewards_of(everything, rules))
    sides = [outcomes_of(each.samples, floor, rules, threshold) for each in (tuned, production)]
    ours, theirs = ({place: each.reward for place, each in side.items()} for side in sides)
    # A miss and a success are both possible, whether or not these tasks drew one.
    rewards = [floor, *ours.values(), *theirs.values()]
    if threshold is None:
        return Paired(ours, theirs, min(rewards), max(rewards))
    rewards.append(threshold)
    shared = {task for task, _ in ours} & {task for task, _ in theirs}
    first, second = (
        fmean([passed for (task, _), passed in passes_of(side).items() if task in shared] or [0])
        for side in sides
    )
    return Paired(
        ours, theirs, min(rewards), max(rewards), threshold=threshold, successes=(first, second)
    )


def _readable(production: Measured) -> Samples:
    """The rollouts whose conversations a judge can be shown."""
    readable = {
        place: each
        for place, each in production.samples.items()
        if each.turns and UNREADABLE not in each.turns[0].request
    }
    if not readable:
        raise UsageError(
            "The judge has nothing of production's to read, as the agent recorded none of its "
            "calls as text. Have the agent or agent.grader give a reward, or name production's "
            "model with --model."
        )
    return readable
