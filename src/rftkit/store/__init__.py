"""The records of a run and the SQLite store that keeps them."""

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
    "Task",
    "Trajectory",
    "Turn",
]
