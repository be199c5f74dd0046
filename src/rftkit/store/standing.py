"""Where a run stands: whether it is going on, and which of its weights did best."""

import fcntl
from pathlib import Path

from rftkit.store.database import LOCK_NAME
from rftkit.store.records import Eval, Json
from rftkit.store.store import Store

ENDED = ("completed", "failed", "stopped", "killed")


def standing(store: Store) -> tuple[str, Json]:
    """The run's status, which is `killed` if its process vanished, and the rest of its record."""
    # Asked before and after, because a run may begin or end while its record is being read.
    was_live = _has_writer(store.run_dir)
    record = store.run()
    status = record.pop("status", "starting" if was_live else "stopped")
    if status not in ENDED and not (was_live or _has_writer(store.run_dir)):
        status = "killed"
    return status, record


def _has_writer(run_dir: Path) -> bool:
    """Whether a process holds the store's lock, which the system frees however that one ends."""
    try:
        with (run_dir / LOCK_NAME).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def best_of(evals: list[Eval]) -> Eval | None:
    """The highest validation reward or win rate, and the later of two that are equal."""

    def merit(evaluation: Eval) -> tuple[float, int]:
        value = evaluation.metrics.get("win_rate", evaluation.reward_mean)
        return -float("inf") if value is None else value, evaluation.step

    return max(evals, key=merit, default=None)
