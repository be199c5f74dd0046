"""What a store keeps about its run as a whole. A key is absent until it is first written."""

from typing import TypedDict

from rftkit.records import Json


class RunRecord(TypedDict, total=False):
    """The store's `run` table, which `rftkit show --json` prints."""

    status: str
    error: str | None
    stop_reason: str | None
    started_at: float
    ended_at: float | None
    active_at: float
    entered_at: dict[str, float]
    paused_seconds: float
    totals: dict[str, float]

    # The config that the run last started with, and what resuming may not change.
    config: Json
    identity: Json
    prompt_format: int
    chat_format: str
    max_validation_tasks: int | None

    # What the stored validations were last brought in line with.
    ranked_by: Json
    success_threshold: float | None

    warm_start: Json
    teacher: Json
    teaching_tasks: int

    # What lets a resumed run repeat no work, and repeat what it should.
    last_batch: Json
    remote: str
    wandb: Json
    mlflow: Json
    tensorboard: Json
    misses_discarded_at: float

    # Only in the store of an evaluation or a gate.
    rules: Json
    measuring: Json
    fresh_since: float
