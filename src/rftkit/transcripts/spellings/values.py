"""Single values, as files and logs write them."""

import json
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from rftkit.records import Json


def decoded(value: Any) -> Any:
    """The object or list that a text holds as JSON, perhaps twice over. Else the value itself."""
    inner = value
    while isinstance(inner, str) and inner.lstrip().startswith(("{", "[", '"')):
        try:
            inner = json.loads(inner)
        except (ValueError, RecursionError):
            break
    return inner if isinstance(inner, dict | list) else value


def object_in(value: Any) -> Json:
    """The object that a value is, or holds as JSON. An empty one for anything else."""
    value = decoded(value)
    return value if isinstance(value, dict) else {}


def list_in(value: Any) -> list[Any]:
    value = decoded(value)
    return value if isinstance(value, list) else []


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def first_of(holder: Json, *names: str) -> Any:
    """The value of the first of these fields that has one."""
    return next((holder[name] for name in names if holder.get(name) not in (None, "")), None)


def without_nulls(holder: Json) -> Json:
    return {name: value for name, value in holder.items() if value is not None}


def with_names_folded(holder: Json, known: Collection[str]) -> Json:
    """The object, with a field such as `Tools` under the `known` name that it stands for."""
    folded = {}
    for name, value in holder.items():
        plain = name.strip().lower()
        is_other_spelling = plain in known and holder.get(plain) is None and value is not None
        if is_other_spelling:
            folded[plain] = value
        else:
            folded.setdefault(name, value)
    return folded


def truth_of(value: Any) -> bool | None:
    """True or false, perhaps as a word. None for anything else, numbers included."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def count_in(value: Any) -> int | None:
    """A count, which pandas writes as a float and ClickHouse as text."""
    text = str(value).removesuffix(".0")
    return int(text) if text.isdecimal() else None


def seconds_of(time: Any) -> float | None:
    """A time in ISO's form, by default in UTC, or as a count of seconds or of their fractions."""
    if isinstance(time, str) and not time.replace(".", "", 1).isdecimal():
        try:
            moment = datetime.fromisoformat(time)
        except ValueError:
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not isinstance(time, str | int | float):
        return None
    seconds = float(time)
    for _ in ("milliseconds", "microseconds", "nanoseconds"):
        if seconds > 1e11:
            seconds /= 1000
    return seconds or None
