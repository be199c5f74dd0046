"""Tools' definitions by themselves, which a user puts beside a log that lacks them."""

from collections.abc import Iterator

from rftkit.records import Json
from rftkit.transcripts.forms.items import Item, Tools

NAME = "Tools' definitions"


def recognises(row: Json) -> bool:
    if row.keys() == {"tools"}:
        return isinstance(row["tools"], list)
    if row.keys() == {"type", "function"}:
        return True
    spec = row.get("toolSpec") or row
    schemas = {"parameters", "input_schema", "inputSchema"}
    return isinstance(spec, dict) and "name" in spec and bool(spec.keys() & schemas)


def read(row: Json) -> Iterator[Item]:
    yield Tools(None, row.get("tools", [row]))
