"""What a validation rollout is worth. A judge's scores are relative, and show no progress."""

from collections.abc import Iterable
from dataclasses import replace

from rftkit.rewards.groups import Rules
from rftkit.store import Trajectory


def floor_of(compared: Iterable[Trajectory], rules: Rules) -> float:
    """The reward for a failure that the model caused: the lowest that was earned, and at most 0.

    Without that bound, a model that solved one task and overflowed on the rest would be perfect.
    """
    earned = (_earned(trajectory, rules) for trajectory in compared)
    return min([0.0, *(reward for reward in earned if reward is not None)])


def reward_of(trajectory: Trajectory, floor: float, rules: Rules) -> float | None:
    """None for a rollout that is left out of the mean."""
    earned = _earned(trajectory, rules)
    if earned is None and rules.failure(trajectory) and rules.counts(trajectory):
        return floor
    return earned


def _earned(trajectory: Trajectory, rules: Rules) -> float | None:
    (rewards,) = replace(rules, judge_weight=None).rewards([trajectory])
    return sum(rewards) if rewards else None
