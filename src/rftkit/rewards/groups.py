"""Turns one task's finished rollouts into the group that GRPO learns from."""

import math
from collections import defaultdict
from collections.abc import Sequence

from rftkit.records import Blame, Comparison, Credit, Group, Member, Trajectory
from rftkit.rewards.advantages import advantages
from rftkit.rewards.rules import Returns, RewardRules

FIRST_ROUND = 2
"""The rollouts that an adaptive group begins with."""

# ART treats a smaller difference than this as none.
_SMALLEST_GAP = 1e-12


def score_group(number: int, trajectories: Sequence[Trajectory], rules: RewardRules) -> Group:
    """Gives each rollout its credit, and finds the comparisons that have something to teach."""
    pairs = zip(trajectories, rules.returns(trajectories), strict=True)
    scored = [(trajectory, returns) for trajectory, returns in pairs if returns]
    comparisons = []
    found: dict[str, list[float]] = defaultdict(list)
    for members in _members(scored, rules.per_turn):
        comparison = list(members.values())
        values = [0.0] * len(comparison)
        if _has_signal(comparison):
            comparisons.append(comparison)
            values = advantages([member.reward for member in comparison])
        for id_, value in zip(members, values, strict=True):
            found[id_].append(value)
    credits = {}
    for trajectory, returns in scored:
        own = found[trajectory.rollout.id]
        credits[trajectory.rollout.id] = Credit(returns[0], own if rules.per_turn else own[0])
    misses = frozenset(t.rollout.id for t, _ in scored if rules.blame(t) is Blame.MISS)
    return Group(number, list(trajectories), credits, misses, comparisons)


def in_first_round(trajectory: Trajectory, size: int = FIRST_ROUND) -> bool:
    """Whether a rollout has one of its group's first `size` places."""
    slot = trajectory.rollout.slot
    return slot is not None and slot.index < size


def _members(scored: list[tuple[Trajectory, Returns]], per_turn: bool) -> list[dict[str, Member]]:
    """What is compared, by rollout id: the whole rollouts, or their first turns, and so on."""
    if not per_turn:
        return [{each.rollout.id: Member(each.turns, returns[0]) for each, returns in scored}]
    by_position: dict[int, dict[str, Member]] = defaultdict(dict)
    for each, returns in scored:
        for position, (turn, to_go) in enumerate(zip(each.turns, returns, strict=False)):
            by_position[position][each.rollout.id] = Member([turn], to_go)
    return list(by_position.values())


def _has_signal(members: Comparison) -> bool:
    """Whether the rewards differ by more than rounding, which would be scaled up like any gap."""
    return not all(
        math.isclose(each.reward, members[0].reward, rel_tol=_SMALLEST_GAP, abs_tol=_SMALLEST_GAP)
        for each in members
    )
