"""The records of a run and the SQLite store that keeps them."""

from typing import TYPE_CHECKING

from rftkit.store.records import (
    Cause,
    Eval,
    Failure,
    GroupOutcome,
    Json,
    Policy,
    Rollout,
    Sampling,
    Slot,
    Split,
    Status,
    Step,
    Task,
    Trajectory,
    Turn,
)

if TYPE_CHECKING:
    from rftkit.store.store import Store
else:

    def __getattr__(name: str) -> object:
        # A worker uses the records without having the store's dependencies installed.
        if name != "Store":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from rftkit.store.store import Store

        return Store


__all__ = [
    "Cause",
    "Eval",
    "Failure",
    "GroupOutcome",
    "Json",
    "Policy",
    "Rollout",
    "Sampling",
    "Slot",
    "Split",
    "Status",
    "Step",
    "Store",
    "Task",
    "Trajectory",
    "Turn",
]
