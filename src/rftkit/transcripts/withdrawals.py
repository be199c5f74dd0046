"""Finds the captured calls that have been deleted, or rated low, since a run chose them."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from pathlib import Path

from rftkit.rewards.success import reaches, required_threshold
from rftkit.sdk.capture.storage import Storage, is_id, storage_for
from rftkit.sources import Source
from rftkit.sources.reading import is_data
from rftkit.transcripts.captured import id_in, read_calls
from rftkit.transcripts.findings import Findings
from rftkit.transcripts.reading import TranscriptReader
from rftkit.transcripts.replies import Faults


class Withdrawals:
    """Looks at a run's `source` as it is now. `least` is the reward that passes, if that is set."""

    def __init__(self, source: str, root: Path, least: float | None) -> None:
        self._source, self._least = source, least
        self._opened = Source(source, "transcript", root)
        self._place = self._opened.files.location(source)
        self._lock = threading.Lock()  # so that callers in several threads list the source once

    def among(self, ids: Iterable[str]) -> set[str]:
        """Those of these transcripts' ids whose calls may no longer be trained on."""
        calls = {id_: call for id_ in ids if is_id(call := call_of(id_))}
        if not calls or self._was_a_copy:
            return set()
        with self._lock:
            rewards = dict(self._rewards(set(calls.values())))
        given = [reward for reward in rewards.values() if reward is not None]
        least = required_threshold(self._least, given, f"which calls in {self._source} are good")
        good = {call for call, r in rewards.items() if r is None or reaches(r, least)}
        return {id_ for id_, call in calls.items() if call not in good}

    def _rewards(self, calls: set[str]) -> Iterator[tuple[str, float | None]]:
        """The latest reward of each of these calls that is still there."""
        for call in calls:
            if call not in self._files and call in self._copies:
                yield call, self._copies[call]
        if names := [self._files[call] for call in calls if call in self._files]:
            for found in read_calls(names, self._storage, _ignore):
                yield found.record["id"], found.reward

    @cached_property
    def _storage(self) -> Storage:
        return storage_for(self._place)

    @cached_property
    def _is_gone(self) -> bool:
        return "://" not in self._place and not Path(self._place).exists()

    @cached_property
    def _was_a_copy(self) -> bool:
        """A file that has been moved away says nothing about the calls that were copied into it."""
        return self._is_gone and is_data(self._source) and not id_in(self._source)

    @cached_property
    def _names(self) -> list[str]:
        return [] if self._is_gone else list(self._opened.names())

    @cached_property
    def _files(self) -> dict[str, str]:
        return {
            id_: self._opened.files.location(name) for name in self._names if (id_ := id_in(name))
        }

    @cached_property
    def _copies(self) -> dict[str, float | None]:
        """The calls that the source has as rows, such as `rftkit transcripts show` prints."""
        with closing(TranscriptReader(self._opened, Faults(), Findings())) as reader:
            return {
                call_of(each.id): each.reward
                for name in self._names
                if not id_in(name)
                for each in reader.file(name, _ignore)
            }


def describe_withdrawn(count: int, source: str) -> str:
    return (
        f"Since this run chose them, {count:,} transcripts have been deleted from {source} or "
        "rated low. They are left out from now on."
    )


def call_of(transcript_id: str) -> str:
    """The transcripts of a call that held several conversations are numbered after a slash."""
    return transcript_id.partition("/")[0]


def _ignore(warning: str) -> None:
    """What cannot be read was named when the run began, or else counts as deleted."""
