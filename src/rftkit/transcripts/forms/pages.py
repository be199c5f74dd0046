"""Rows inside a wrapper: a page of an API's results, or CloudWatch's events."""

from collections.abc import Iterator
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms.items import Inner, Item
from rftkit.transcripts.spellings.values import first_of, object_in

NAME = "Pages of rows"

_LISTS = ("data", "runs", "traces", "observations", "scores", "events", "logEvents", "results")


def recognises(row: Json) -> bool:
    return _rows(row) is not None


def read(row: Json) -> Iterator[Item]:
    yield from map(Inner, _rows(row) or ())


def _rows(row: Json) -> list[Any] | None:
    logged = object_in(first_of(row, "message", "@message"))
    if logged and row.keys() & {"timestamp", "@timestamp"}:
        return [logged]
    lists = [row[name] for name in _LISTS if isinstance(row.get(name), list)]
    return [_with_fields(each) for rows in lists for each in rows] if lists else None


def _with_fields(row: Any) -> Any:
    """A query of CloudWatch's Logs Insights gives each event as a list of its fields."""
    cells = list(map(object_in, row)) if isinstance(row, list) else []
    logged = [cell.get("value") for cell in cells if cell.get("field") == "@message"]
    return object_in(logged[0]) if logged else row
