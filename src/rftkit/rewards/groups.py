"""Turns one task's finished rollouts into the group that GRPO learns from."""

import math
from collections.abc import Iterable, Sequence

from rftkit.records import Blame, Comparison, Group, Member, Trajectory
from rftkit.rewards.rules import RewardRules

FIRST_ROUND = 2
"""The rollouts that an adaptive group begins with."""

# ART treats a smaller difference than this as none.
_SMALLEST_GAP = 1e-12


def score_group(number: int, trajectories: Sequence[Trajectory], rules: RewardRules) -> Group:
    """Gives each rollout its reward, and finds the comparisons that have something to teach."""
    pairs = zip(trajectories, rules.returns(trajectories), strict=True)
    scored = [(trajectory, returns) for trajectory, returns in pairs if returns]
    comparisons = [[Member(t.turns, returns[0]) for t, returns in scored]]
    if rules.per_turn:
        comparisons = [[] for _ in range(max((len(t.turns) for t, _ in scored), default=0))]
        for trajectory, returns in scored:
            for members, turn, to_go in zip(comparisons, trajectory.turns, returns, strict=False):
                members.append(Member([turn], to_go))
    return Group(
        number,
        list(trajectories),
        rewards={trajectory.rollout.id: returns[0] for trajectory, returns in scored},
        misses=frozenset(t.rollout.id for t, _ in scored if rules.blame(t) is Blame.MISS),
        comparisons=list(filter(_has_signal, comparisons)),
    )


def first_rewards(groups: Iterable[Group], size: int) -> list[float]:
    """Those of the rollouts in each group's first `size` places."""
    return [
        group.rewards[each.rollout.id]
        for group in groups
        for each in group.scored
        if each.rollout.slot and each.rollout.slot.index < size
    ]


def _has_signal(members: Comparison) -> bool:
    """Whether the rewards differ by more than rounding, which would be scaled up like any gap."""
    return not all(
        math.isclose(each.reward, members[0].reward, rel_tol=_SMALLEST_GAP, abs_tol=_SMALLEST_GAP)
        for each in members
    )
