"""Tells a file that an agent wrote from one that its owner edited, by when that happened."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from rftkit.errors import RftError
from rftkit.store import Store
from rftkit.store.database import FILE_NAME

MEASURED = "measured"
"""The folder, in a run's, where `rftkit eval` keeps a store for each model."""

# A file's time comes from a coarser clock than a rollout's.
_TICK_SECONDS = 0.01


def written_in_a_rollout(run_dir: Path) -> Callable[[Path], bool]:
    """A test of whether a file was last changed while one of the run's rollouts was running."""

    @cache
    def spans() -> list[tuple[float, float]]:
        found = []
        for path in (run_dir / FILE_NAME, *run_dir.glob(f"{MEASURED}/*/{FILE_NAME}")):
            with suppress(RftError), Store.read(path.parent) as store:
                found += store.queries().spans()
        return found

    def is_written(file: Path) -> bool:
        try:
            at = file.stat().st_mtime
        except OSError:  # A running agent has just deleted it.
            return True
        return any(started - _TICK_SECONDS <= at <= ended for started, ended in spans())

    return is_written
