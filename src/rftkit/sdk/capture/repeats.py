"""Each request of a conversation repeats the earlier messages. They are held and written once."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Json = dict[str, Any]
Noted = dict[str, str | list[str]]
"""A request as JSON text, which the agent cannot change. A list has a text for each item."""

_POINTER_BYTES = 8


def _as_json(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    return dict(value) if isinstance(value, Mapping) else f"<{type(value).__name__}>"


snapshot = json.JSONEncoder(default=_as_json).encode
"""A value as JSON text. It may hold pydantic models."""


class Texts:
    """The texts that some requests are made of, each once. `size` is about their bytes."""

    def __init__(self) -> None:
        self.size = 0
        self._known: dict[str, str] = {}

    def note(self, request: Json) -> Noted:
        return {
            name: list(map(self._text, value))
            if isinstance(value, list | tuple)
            else self._text(value)
            for name, value in request.items()
        }

    def _text(self, value: object) -> str:
        text = snapshot(value)
        known = self._known.setdefault(text, text)
        self.size += len(text) if known is text else _POINTER_BYTES
        return known


def restored(request: Noted, parse: Callable[[str], Any]) -> Json:
    """If `parse` remembers its results, equal items of different requests are one object."""
    return {
        name: list(map(parse, texts)) if isinstance(texts, list) else parse(texts)
        for name, texts in request.items()
    }


def without_repeats(calls: list[Json]) -> Iterator[Json]:
    """The calls as they are written, with only what is new in each request.

    A field in `extends` goes on from the request before. The items of all the lists that are
    written are numbered, and a list that repeats some in another way has their `ranges`. That
    happens when two conversations take turns, or when an agent edits its history.
    """
    before: Json = {}
    numbers: dict[int, int] = {}
    count = 0
    for call in calls:
        request = call["request"]
        written = dict(request)
        extends = []
        ranges: dict[str, list[list[int]]] = {}
        for name, value in request.items():
            if _goes_on(before.get(name), value):
                extends.append(name)
                written[name] = value[len(before[name]) :]
            elif isinstance(value, list) and any(id(item) in numbers for item in value):
                written[name] = list({id(v): v for v in value if id(v) not in numbers}.values())
                ranges[name] = []
            for item in written[name] if isinstance(value, list) else ():
                numbers.setdefault(id(item), count)
                count += 1
            if name in ranges:
                ranges[name] = _as_ranges(numbers[id(item)] for item in value)
        before = request
        yield (
            call | {"request": written, "extends": extends} | ({"ranges": ranges} if ranges else {})
        )


def with_repeats(calls: Iterable[Json]) -> Iterator[Json]:
    """Undoes `without_repeats`."""
    request: Json = {}
    items: list[Any] = []
    for call in calls:
        own = call["request"]
        items += [item for value in own.values() if isinstance(value, list) for item in value]
        request = own | {name: request[name] + own[name] for name in call["extends"]}
        for name, ranges in call.get("ranges", {}).items():
            request[name] = [item for start, stop in ranges for item in items[start:stop]]
        yield {**call, "request": request}


def _goes_on(old: object, new: object) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return new[: len(old)] == old
    return isinstance(old, str) and isinstance(new, str) and new.startswith(old)


def _as_ranges(numbers: Iterable[int]) -> list[list[int]]:
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return ranges
