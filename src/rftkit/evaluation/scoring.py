"""Scores validation rollouts by the agent's reward alone, since a judge's scores are relative."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import NamedTuple, TypeVar

from rftkit.records import Blame, Cause, Trajectory
from rftkit.rewards.rules import RewardRules
from rftkit.rewards.success import reaches
from rftkit.rollouts.outside.deployed import ENDPOINT

Key = TypeVar("Key")
Place = tuple[int, int]
"""A task's position, and the number of a sample of it."""
Samples = dict[Place, Trajectory]


@dataclass(frozen=True, slots=True)
class _ComparingRules(RewardRules):
    def blame(self, trajectory: Trajectory) -> Blame | None:
        rollout = trajectory.rollout
        cause = rollout.failure and rollout.failure.cause
        # A named model's call may be refused for LiteLLM's sake, which says nothing of the model.
        is_refused_by_policy = cause is Cause.BAD_REQUEST and rollout.answered_by in (
            None,
            ENDPOINT,
        )
        if cause is Cause.PROMPT_TOO_LONG or is_refused_by_policy:
            return Blame.MISS
        return RewardRules.blame(self, trajectory)


def comparing(rules: RewardRules) -> RewardRules:
    """The rules between different models, by which a task that one cannot take is its miss."""
    return _ComparingRules(**asdict(rules))


def samples_of(attempts: Iterable[Trajectory], rules: RewardRules) -> Samples:
    """The latest attempt that counts at each place of one validation."""
    return {
        (slot.group, slot.index): each
        for each in attempts
        if (slot := each.rollout.slot) and rules.counts(each)
    }


class Outcome(NamedTuple):
    """One rollout's reward, and whether that counts as a success, if that is known."""

    reward: float
    passed: bool | None


def outcomes_of(
    samples: Mapping[Key, Trajectory], floor: float, rules: RewardRules, threshold: float | None
) -> dict[Key, Outcome]:
    """The outcome of each rollout that counts. A miss gets `floor`, and never passes."""
    outcomes = {}
    for key, trajectory in samples.items():
        if (earned := _earned(trajectory, rules)) is not None:
            is_enough = None if threshold is None else reaches(earned, threshold)
            outcomes[key] = Outcome(earned, not rules.failure(trajectory) and is_enough)
        elif rules.blame(trajectory) is Blame.MISS:
            outcomes[key] = Outcome(floor, False)
    return outcomes


def floor_of(compared: Iterable[Trajectory], rules: RewardRules) -> float:
    """The reward of a miss. All that are compared stand in for its group, which may be just it."""
    return rules.miss_reward(rewards_of(compared, rules))


def rewards_of(trajectories: Iterable[Trajectory], rules: RewardRules) -> list[float]:
    earned = (_earned(trajectory, rules) for trajectory in trajectories)
    return [reward for reward in earned if reward is not None]


def passes_of(outcomes: Mapping[Key, Outcome]) -> dict[Key, float]:
    """1 or 0 for each, or nothing at all unless it is known of each whether it passed."""
    known = {key: float(each.passed) for key, each in outcomes.items() if each.passed is not None}
    return known if len(known) == len(outcomes) else {}


def needs_judge(trajectories: Iterable[Trajectory], rules: RewardRules) -> bool:
    """Whether some of these finished, and none of those has a reward of its agent's."""
    finished = [each for each in trajectories if not rules.failure(each)]
    return bool(finished) and not any(each.rollout.rewards for each in finished)


def task_means(values: Mapping[Place, float]) -> dict[int, float]:
    return {task: fmean(each) for task, each in by_task(values).items()}


def by_task(values: Mapping[Place, float]) -> dict[int, list[float]]:
    grouped = defaultdict(list)
    for (task, _), value in values.items():
        grouped[task].append(value)
    return grouped


def _earned(trajectory: Trajectory, rules: RewardRules) -> float | None:
    returns = replace(rules, judge_weight=None).earned(trajectory)
    return returns[0] if returns else None
