"""What each stage of training added: the warm start to the base, and GRPO to what came before."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Literal

from rftkit.evaluation.scoring import Outcome, Place, floor_of, outcomes_of, samples_of, task_means
from rftkit.evaluation.statistics import TAIL, Estimate, mean_of, rate_of
from rftkit.migration import recorded_rules
from rftkit.records import Eval
from rftkit.store import Store
from rftkit.store.run_status import best_of

WARM_START, GRPO = "warm start", "GRPO"

Measure = Literal["success", "reward", "win rate"]
Finding = Literal["gain", "loss", "none shown"]

# Five tasks that all go one way could still be chance, whatever Student's interval says.
_FEWEST_CHANGED = 6
# In standard errors: one chance in twenty.
_CLEAR_FALL = 1.645
_FINDINGS = {
    "gain": "a gain beyond noise",
    "loss": "a loss beyond noise",
    "none shown": "no gain shown",
}


@dataclass(frozen=True)
class Stage:
    """The weights that a stage left after `step`, beside those of the stage `before` it.

    `candidates` counts the validated checkpoints of this stage, of which these may be the luckiest.
    """

    name: str
    before: str
    step: int
    candidates: int = 1


@dataclass(frozen=True)
class StageGain:
    """A stage's `difference` from the one before, task by task. A win rate's is from one half."""

    stage: str
    before: str
    step: int
    candidates: int
    measure: Measure
    difference: Estimate
    finding: Finding
    sentence: str = field(init=False)

    def __post_init__(self) -> None:
        subject = "The warm start" if self.stage == WARM_START else f"GRPO, after step {self.step},"
        sentence = (
            f"{subject} added {self.amount} to {self.before} ({self.evidence}): {self.conclusion}."
        )
        object.__setattr__(self, "sentence", sentence)

    @property
    def amount(self) -> str:
        unit = "in mean reward" if self.measure == "reward" else f"points of {self.measure}"
        return f"{self._figure(self.difference.mean)} {unit}"

    @property
    def conclusion(self) -> str:
        return _FINDINGS[self.finding]

    @property
    def evidence(self) -> str:
        found = self.difference
        evidence = f"{found.tasks:,} tasks" if found.tasks > 1 else "1 task"
        if found.low is not None and found.high is not None:
            interval = f"{self._figure(found.low)} to {self._figure(found.high)}"
            evidence = f"95% interval {interval} on {evidence}"
        if self.candidates > 1:
            evidence += f", allowing for a choice among {self.candidates} checkpoints"
        return evidence

    def _figure(self, value: float) -> str:
        return f"{value:+.3f}" if self.measure == "reward" else f"{100 * value:+.1f}"


def by_rewards(
    stage: Stage, after: Mapping[Place, Outcome], before: Mapping[Place, Outcome]
) -> StageGain | None:
    """None if no task was finished by both."""
    ours, theirs = (
        task_means({place: outcome.reward for place, outcome in side.items()})
        for side in (after, before)
    )
    differences = [ours[task] - theirs[task] for task in ours if task in theirs]
    if (difference := mean_of(differences, stage.candidates)) is None:
        return None
    rewards = {outcome.reward for side in (after, before) for outcome in side.values()}
    widest = max(1, max(rewards) - min(rewards))
    if len(set(differences)) == 1:
        difference = _with_room_for_exceptions(difference, widest)
    elif difference.low is not None and difference.high is not None:
        low, high = max(difference.low, -widest), min(difference.high, widest)
        difference = replace(difference, low=low, high=high)
    measure: Measure = "success" if rewards <= {0, 1} else "reward"
    return _gain(stage, measure, difference, changed=sum(map(bool, differences)))


def _with_room_for_exceptions(alike: Estimate, widest: float) -> Estimate:
    """Student's interval has no width if all tasks agree, though others might not."""
    unseen = 1 - TAIL ** (1 / alike.tasks)
    low = alike.mean - unseen * (widest + alike.mean)
    high = alike.mean + unseen * (widest - alike.mean)
    return Estimate(alike.mean, low, high, alike.tasks)


def by_wins(stage: Stage, shares: list[float]) -> StageGain | None:
    """From each task's share of wins before a judge."""
    if (rate := rate_of(shares, stage.candidates)) is None:
        return None
    assert rate.low is not None and rate.high is not None
    difference = Estimate(rate.mean - 0.5, rate.low - 0.5, rate.high - 0.5, rate.tasks)
    return _gain(stage, "win rate", difference, changed=rate.tasks)


def _gain(stage: Stage, measure: Measure, difference: Estimate, changed: int) -> StageGain:
    finding: Finding = "none shown"
    if changed >= _FEWEST_CHANGED and (difference.low or 0) > 0:
        finding = "gain"
    elif changed >= _FEWEST_CHANGED and (difference.high or 0) < 0:
        finding = "loss"
    return StageGain(
        stage.name, stage.before, stage.step, stage.candidates, measure, difference, finding
    )


def grpo_validations(evals: list[Eval]) -> list[Eval]:
    """Those of weights that GRPO made."""
    before = max((each.policy_step for each in evals if each.warm_started), default=0)
    return [each for each in evals if each.policy_step > before]


def in_order(
    evals: list[Eval], warm_step: int | None, grpo_step: int | None, start: str = "the base model"
) -> list[Stage]:
    """The stages that ended at these steps, each beside the one before it."""
    stages = []
    if warm_step is not None:
        stages.append(Stage(WARM_START, start, warm_step))
    if grpo_step is not None:
        candidates = len({each.policy_step for each in grpo_validations(evals)})
        stages.append(Stage(GRPO, "the warm start" if stages else start, grpo_step, candidates))
    return stages


def stage_gains(store: Store, policy_step: int | None = None) -> list[StageGain]:
    """From a run's validations, for the stages that led to these weights, or to GRPO's best."""
    evals = store.evals()
    if not evals or evals[0].step:
        return []
    reached = [each for each in evals if policy_step is None or each.policy_step <= policy_step]
    warm_step = next((each.step for each in reached if each.warm_started), None)
    tuned = best_of([e for e in grpo_validations(evals) if policy_step in (None, e.policy_step)])
    began_from_adapter = store.run().get("identity", {}).get("train.init_adapter")
    start = "the starting adapter" if began_from_adapter else "the base model"
    by_step, before, gains = {each.step: each for each in evals}, evals[0], []
    for stage in in_order(evals, warm_step, tuned.step if tuned else None, start):
        gains.append(_validated(store, stage, by_step[stage.step], before))
        before = by_step[stage.step]
    return [gain for gain in gains if gain]


def has_fallen(store: Store, latest: Eval, best: Eval) -> bool:
    """Whether a validation is worse than an earlier one by more than chance would make it.

    A needless alarm costs only some steps, so this asks for less evidence than a finding does.
    """
    if "win_rate" in latest.metrics and "win_rate" in best.metrics:
        # Only the means are stored, so each is given the widest spread that it could have.
        error = math.sqrt(sum(0.25 / max(1, e.tasks - e.lost) for e in (latest, best)))
        return best.metrics["win_rate"] - latest.metrics["win_rate"] > _CLEAR_FALL * error
    gain = _validated(store, Stage(GRPO, "the best", latest.step), latest, best)
    if gain is None or gain.difference.high is None:
        return False
    error = (gain.difference.high - gain.difference.mean) / NormalDist().inv_cdf(1 - TAIL)
    return -gain.difference.mean > _CLEAR_FALL * error


def _validated(store: Store, stage: Stage, after: Eval, before: Eval) -> StageGain | None:
    if (win_rate := after.metrics.get("win_rate")) is not None:
        # The judge has compared each validation with the first, and with no other.
        return None if before.step else by_wins(stage, [win_rate] * (after.tasks - after.lost))
    rules, queries = recorded_rules(after.rules), store.queries()
    sides = [samples_of(queries.counted("validation", e.step), rules) for e in (after, before)]
    floor = floor_of([each for side in sides for each in side.values()], rules)
    ours, theirs = (outcomes_of(side, floor, rules, threshold=None) for side in sides)
    return by_rewards(stage, ours, theirs)
