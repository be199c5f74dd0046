"""Rewarded turns, as they pass from the rewards to a backend."""

from typing import NamedTuple

from rftkit.store.records import Turn


class Member(NamedTuple):
    """Turns that earned one reward together."""

    turns: list[Turn]
    reward: float


Group = list[Member]
"""Members that GRPO compares with one another."""
