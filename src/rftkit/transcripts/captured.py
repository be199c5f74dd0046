"""Reads captured production calls with their feedback, and turns them into transcripts."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.records import Json, Transcript
from rftkit.sdk.capture import record
from rftkit.sdk.capture.storage import (
    CALL,
    FEEDBACK,
    Storage,
    day_of,
    is_day,
    is_id,
    name_of,
    storage_for,
)
from rftkit.sdk.results import as_number
from rftkit.sources import Source
from rftkit.tasks.splits import digest_of
from rftkit.transcripts.calls import chat_calls
from rftkit.transcripts.replies import Faults
from rftkit.transcripts.rollouts import from_calls

_MOST_NAMED, _BATCH = 20, 256


@dataclass(frozen=True, slots=True)
class CapturedCall:
    """One call of a handler in production, as saved at `name`, and its latest feedback."""

    name: str
    record: Json
    reward: float | None

    def transcripts(self, faults: Faults) -> list[Transcript]:
        """None if the handler failed. Raises `ValueError` with the reason if it is unreadable."""
        if self.record["failed"]:
            return []
        try:
            calls = list(chat_calls(record.whole_calls(self.record)))
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError("it is not as capture wrote it") from None
        if self.record["rftkit_capture"] == 1:
            # It has each call twice, if a wrapped client was inside a wrapped model.
            calls = list({_what_was_said(*call): call for call in calls}.values())
        found = from_calls(self.record["id"], calls, self.reward, faults)
        started = self.record.get("started_at")
        return [replace(each, source=self.name, captured_at=started) for each in found]


def _what_was_said(request: Json, completion: Json) -> str:
    return digest_of([request | {"model": None}, completion["choices"]])


class CapturedCalls:
    """The calls and feedback in a folder or under an S3 prefix, by id."""

    def __init__(self, source: str, root: Path = Path()) -> None:
        opened = Source(source, "transcript", root)
        self._source = opened.files.location(source)
        self.storage = storage_for(self._source)
        if "://" not in source and not Path(self._source).is_dir():
            raise UsageError(f"{source} is not a folder. Name the one that RFT_CAPTURE names.")
        names = list(
            opened.files.under(self._source, lambda n: bool(id_in(n) or id_in(n, FEEDBACK)))
        )
        self.calls = {id_: name for name in names if (id_ := id_in(name))}
        self.feedback = {id_: name for name in names if (id_ := id_in(name, FEEDBACK))}

    def feedback_name(self, id_: str) -> str | None:
        """The place beside its call. None if it has no call here, and would not be saved here."""
        if id_ in self.calls:
            return self.calls[id_].removesuffix(CALL) + FEEDBACK
        if self._folder_name == day_of(id_):
            return f"{self._source.rstrip('/')}/{id_}{FEEDBACK}"
        return name_of(self._source, id_, FEEDBACK) if self._is_root else None

    @cached_property
    def _folder_name(self) -> str:
        path = Path(self._source)
        return (path if "://" in self._source else path.resolve()).name

    @cached_property
    def _is_root(self) -> bool:
        """Whether the days' folders lie here, and not above or below."""
        if not self.calls:
            return not is_day(self._folder_name)
        return any(
            Path(name) == Path(name_of(self._source, id_, CALL)) for id_, name in self.calls.items()
        )

    def delete(self, id_: str) -> bool:
        """Delete a call and its feedback. False if there was neither."""
        if not is_id(id_):
            return False
        try:
            for name in filter(None, {self.feedback_name(id_), self.feedback.get(id_)}):
                for each in (name.removesuffix(FEEDBACK) + CALL, name):
                    self.storage.delete(each)
        except OSError as error:
            raise UsageError(f"Cannot delete {each}: {error.strerror or error}.") from None
        return id_ in self.calls or id_ in self.feedback


def id_in(name: str, suffix: str = CALL) -> str | None:
    """The call that a file belongs to, if its name is one that capture gives."""
    stem, found = os.path.splitext(os.path.basename(name))  # noqa: PTH119, PTH122
    return stem if found == suffix and is_id(stem) else None


def read_calls(
    names: Iterable[str], storage: Storage, warn: Callable[[str], None]
) -> Iterator[CapturedCall]:
    """The calls in these files, fetched several at a time. A damaged one is named to `warn`."""
    skips = Skips(warn)
    with ThreadPoolExecutor(storage.threads) as pool:
        for batch in batched(names, _BATCH):
            for name, work in [(name, pool.submit(_read, name, storage)) for name in batch]:
                try:
                    if call := work.result():
                        yield call
                except ValueError as error:
                    skips.add(name, error)
    skips.close()


class Skips:
    """Names the first calls that are skipped, and counts the rest."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._count = warn, 0

    def add(self, name: str, reason: object) -> None:
        self._count += 1
        if self._count <= _MOST_NAMED:
            self._warn(f"{name}: skipped, as {reason}.")

    def close(self) -> None:
        if self._count > _MOST_NAMED:
            self._warn(f"{self._count:,} captured calls were skipped in all.")


def _read(name: str, storage: Storage) -> CapturedCall | None:
    try:
        data, feedback = storage.get(name), storage.get(name.removesuffix(CALL) + FEEDBACK)
    except OSError as error:
        raise UsageError(
            f"Cannot read {name} or its feedback: {error.strerror or error}. Captured calls are "
            "private to the user that wrote them."
        ) from None
    if data is None:  # It has just been deleted.
        return None
    try:
        content = json.loads(data)
        reward = None if feedback is None else as_number(json.loads(feedback)["reward"])
        is_newer = content["rftkit_capture"] > record.FORMAT
        is_whole = is_newer or all(
            {"model", "served_by"} <= call.keys() for call in content["calls"]
        )
        if not (is_newer or (is_whole and {"id", "failed"} <= content.keys())):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it or its feedback is not as capture wrote it") from None
    if is_newer:
        raise UsageError(f"{name} was captured by a newer rftkit. Upgrade this one to read it.")
    return CapturedCall(name, content, reward)
