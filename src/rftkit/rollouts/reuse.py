"""Which rollouts of an interrupted process a resumed run may use, instead of running them again."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from rftkit.records import Trajectory
from rftkit.rewards.rules import RewardRules
from rftkit.store import Store

Key = TypeVar("Key")


async def discard_misses(store: Store) -> None:
    """Have the misses so far run again on resuming, as a mended agent must get to try again."""
    await store.set_run(misses_discarded_at=time.time())


def reusable(store: Store, rules: RewardRules) -> Callable[[Trajectory], bool]:
    """Tells which of an earlier process's rollouts may fill their slots."""
    since = store.run().get("misses_discarded_at", 0)

    def is_reusable(trajectory: Trajectory) -> bool:
        rollout = trajectory.rollout
        return rules.counts(trajectory) and not (rollout.failure and rollout.started_at < since)

    return is_reusable


def reusable_among(
    stored: Iterable[tuple[Key, Trajectory]], is_reusable: Callable[[Trajectory], bool]
) -> dict[Key, Trajectory]:
    """The latest that is reusable under each key, and none if all of those missed.

    Then the fault was likelier in the agent, or in something that it depends on.
    """
    kept = {key: each for key, each in stored if is_reusable(each)}
    return {} if all(each.rollout.failure for each in kept.values()) else kept
