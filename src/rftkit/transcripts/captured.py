"""Reads captured production calls with their feedback, and turns them into transcripts."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from rftkit.console import Tally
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
from rftkit.sources.files import Files
from rftkit.tasks.splits import digest_of
from rftkit.transcripts.calls import chat_calls, served_by
from rftkit.transcripts.replies import Faults
from rftkit.transcripts.rollouts import from_calls, meaning_of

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
        payload = self.record.get("payload", {})
        last = meaning_of(calls[-1][1]["choices"][0]["message"]) if len(found) > 1 else None
        return [
            replace(
                each,
                source=self.name,
                captured_at=started,
                payload=payload,
                ends_its_call=last in (None, meaning_of(each.messages[-1])),
            )
            for each in found
        ]

    def models(self) -> list[tuple[str, str]]:
        """Each model that answered and the one that was asked for, found without translating."""
        calls = [] if self.record["failed"] else self.record["calls"]
        pairs = ((served_by(each) or str(each["model"]), str(each["model"])) for each in calls)
        return list(dict.fromkeys(pairs))


def _what_was_said(request: Json, completion: Json) -> str:
    return digest_of([request | {"model": None}, completion["choices"]])


class CapturedCalls:
    """The calls and feedback in a folder or under an S3 prefix, by id.

    Where they lie as capture left them, one id's files are found without listing the others.
    """

    def __init__(self, source: str, root: Path = Path()) -> None:
        self._source = Files(root, "transcript").location(source)
        self._files = Files(Path(), "transcript")
        self.storage = storage_for(self._source)
        if "://" not in source and not Path(self._source).is_dir():
            raise UsageError(f"{source} is not a folder. Name the one that RFT_CAPTURE names.")

    @cached_property
    def calls(self) -> dict[str, str]:
        return {id_: name for name in self._names if (id_ := id_in(name))}

    @cached_property
    def feedback(self) -> dict[str, str]:
        return {id_: name for name in self._names if (id_ := id_in(name, FEEDBACK))}

    def read(self, warn: Callable[[str], None]) -> Iterator[CapturedCall]:
        return read_listed(self._names, self._source, warn)

    def feedback_name(self, id_: str) -> str | None:
        """The place beside its call. None if it has no call here, and would not be saved here."""
        if name := self._usual_feedback_name(id_):
            return name
        if id_ in self.calls:
            return self.calls[id_].removesuffix(CALL) + FEEDBACK
        return name_of(self._source, id_, FEEDBACK) if self._is_root else None

    def has_call(self, id_: str) -> bool:
        name = self.feedback_name(id_)
        return (
            name is not None and _get(self.storage, name.removesuffix(FEEDBACK) + CALL) is not None
        )

    def _usual_feedback_name(self, id_: str) -> str | None:
        """Its place, if that follows from the id with no listing of the calls."""
        if self._folder_name == day_of(id_):
            return f"{self._source.rstrip('/')}/{id_}{FEEDBACK}"
        return name_of(self._source, id_, FEEDBACK) if self._holds_only_days else None

    @cached_property
    def _names(self) -> list[str]:
        return list(self._files.under(self._source, is_captured))

    @cached_property
    def _holds_only_days(self) -> bool:
        found = False
        for name in self._files.children(self._source):
            if name.endswith("/") and is_day(name[:-1]):
                found = True
            elif is_captured(name) or (name.endswith("/") and not name.startswith(".")):
                return False
        return found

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
        usual = self._usual_feedback_name(id_)
        places = {usual} if usual else {self.feedback_name(id_), self.feedback.get(id_)}
        was_there = False
        for name in filter(None, places):
            for each in (name.removesuffix(FEEDBACK) + CALL, name):
                was_there = was_there or _get(self.storage, each) is not None
                try:
                    self.storage.delete(each)
                except OSError as error:
                    raise UsageError(f"Cannot delete {each}: {error.strerror or error}.") from None
        return was_there


def id_in(name: str, suffix: str = CALL) -> str | None:
    """The call that a file belongs to, if its name is one that capture gives."""
    stem, found = os.path.splitext(os.path.basename(name))  # noqa: PTH119, PTH122
    return stem if found == suffix and is_id(stem) else None


def is_captured(name: str) -> bool:
    return bool(id_in(name) or id_in(name, FEEDBACK))


def read_listed(
    names: Iterable[str], source: str, warn: Callable[[str], None]
) -> Iterator[CapturedCall]:
    """The calls among the files of `source`, in order. Only feedback that is listed is fetched."""

    def paired() -> Iterator[tuple[str, bool]]:
        rated = set()  # "ID.feedback" comes before "ID.json".
        for name in names:
            if name.endswith(FEEDBACK):
                rated.add(name.removesuffix(FEEDBACK) + CALL)
            else:
                yield name, name in rated or name == source
                rated.discard(name)

    tally = Tally(f"calls of {source}")
    for call in _read_all(paired(), storage_for(source), warn):
        tally.add()
        yield call


def read_calls(
    names: Iterable[str], storage: Storage, warn: Callable[[str], None]
) -> Iterator[CapturedCall]:
    """The calls in these files, each with its feedback as that is now."""
    return _read_all(((name, True) for name in names), storage, warn)


def _read_all(
    files: Iterator[tuple[str, bool]], storage: Storage, warn: Callable[[str], None]
) -> Iterator[CapturedCall]:
    """Each of `files` says whether its call may have feedback. A damaged one is named to `warn`."""
    skips = Skips(warn)
    for name, data, feedback in _fetched(files, storage):
        if data is None:  # It has just been deleted.
            continue
        try:
            yield _parsed(name, data, feedback)
        except ValueError as error:
            skips.add(name, error)
    skips.close()


def _fetched(
    files: Iterator[tuple[str, bool]], storage: Storage
) -> Iterator[tuple[str, bytes | None, bytes | None]]:
    """Fetches ever more at once, so that a caller who stops early has paid for few others."""

    def fetch(file: tuple[str, bool]) -> tuple[str, bytes | None, bytes | None]:
        name, may_be_rated = file
        feedback = _get(storage, name.removesuffix(CALL) + FEEDBACK) if may_be_rated else None
        return name, _get(storage, name), feedback

    if storage.threads == 1:
        yield from map(fetch, files)
        return
    at_once = 1
    with ThreadPoolExecutor(storage.threads) as pool:
        while batch := list(islice(files, at_once)):
            yield from pool.map(fetch, batch)
            at_once = min(2 * at_once, _BATCH)


def _get(storage: Storage, name: str) -> bytes | None:
    try:
        return storage.get(name)
    except OSError as error:
        raise UsageError(
            f"Cannot read {name}: {error.strerror or error}. Captured calls are private to the "
            "user that wrote them."
        ) from None


class Skips:
    """Names the first calls or transcripts that are skipped, and counts the rest."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn, self._count = warn, 0

    def add(self, name: str, reason: object) -> None:
        self._count += 1
        if self._count <= _MOST_NAMED:
            self._warn(f"{name}: skipped, as {reason}.")

    def close(self) -> None:
        if self._count > _MOST_NAMED:
            self._warn(f"{self._count:,} captured calls were skipped in all.")


def _parsed(name: str, data: bytes, feedback: bytes | None) -> CapturedCall:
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
