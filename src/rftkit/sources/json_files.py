"""Reads JSON Lines and JSON, told apart by their content since people mix up the suffixes."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from rftkit.records import Json
from rftkit.sources.files import check_size
from rftkit.sources.json_parsing import Cursor, Parser, TooLarge, invalid, skip_gap
from rftkit.sources.report import SourceReport
from rftkit.sources.rows import MAX_ROW_BYTES, Parsed, is_messages

_CONTENT_LINE = re.compile(r"^(?![ \t\ufeff]*(?://|#|$)).+", re.MULTILINE)
_SAMPLE_LINES = 50
_WRAPPERS = {"data", "examples", "items", "records", "rows", "tasks", "train", "validation", "test"}
_SAVE_ROWS = "Save one object a row; in pandas, to_json(path, orient='records', lines=True)."


def read_json(pieces: Iterator[str], report: SourceReport) -> Parsed:
    """The rows of a text that arrives in pieces. Little more than one row is held at a time."""
    head, is_whole = _head(pieces)
    read = _read_lines if _is_json_lines(head, is_whole) else _read_document
    return read(chain([head], pieces), Parser(report))


def _head(pieces: Iterator[str]) -> tuple[str, bool]:
    """Enough of the text to tell its form by, and whether that is all of it."""
    head = next(pieces, "")
    for piece in pieces:
        head += piece
        if head.count("\n") > _SAMPLE_LINES or len(head) > MAX_ROW_BYTES:
            return head, False
    return head, True


def _is_json_lines(head: str, is_whole: bool) -> bool:
    lines = [match[0] for match in islice(_CONTENT_LINE.finditer(head), _SAMPLE_LINES)]
    if len(lines) < 2:
        return False
    if _is_json(lines[0]):
        return True
    # Otherwise the first line either opens a document or is a broken row among valid ones.
    first = lines[0].strip()
    opens = first.startswith("[") or first.endswith(("{", "["))
    if opens and (len(first) == 1 or not _ends_in_rows(head, is_whole)):
        return False
    return any(line.startswith(("{", "[")) and _is_json(line) for line in lines)


def _ends_in_rows(head: str, is_whole: bool) -> bool:
    *earlier, last = head.rstrip().rsplit("\n", 3)
    if is_whole:
        return _is_json(last)
    # Inside a document, two values have a comma between them.
    return all(_is_json(line) and not line.rstrip().endswith(",") for line in earlier[-2:])


def _is_json(line: str) -> bool:
    try:
        json.loads(line.lstrip("\ufeff").rstrip(" \t,"), strict=False, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _lines(pieces: Iterator[str], name: str) -> Iterator[str]:
    begun: list[str] = []
    for piece in pieces:
        *ended, rest = piece.split("\n")
        if ended:
            ended[0] = "".join([*begun, ended[0]])
            begun.clear()
            yield from ended
        begun.append(rest)
        check_size(sum(map(len, begun)), f"A line of {name}")
    yield "".join(begun)


def _read_lines(pieces: Iterator[str], parser: Parser) -> Parsed:
    for number, line in enumerate(_lines(pieces, parser.report.name), 1):
        start = 0 if line.startswith("{") else skip_gap(line, 0)
        while start < len(line):
            try:
                value, end = parser.parse(line, start, number)
            except (json.JSONDecodeError, RecursionError) as error:
                parser.report.skip(number, f"it is {invalid(error)}")
                break
            start = end if end == len(line) else skip_gap(line, end)
            # Two objects share a line when files without a final newline were joined.
            if start < len(line) and not line.startswith(("{", "\ufeff{"), end):
                parser.report.skip(
                    number, f"it is not valid JSON (extra text at column {start + 1})"
                )
                break
            if not parser.skips_repeated_key(number):
                yield number, value


def _read_document(pieces: Iterator[str], parser: Parser) -> Parsed:
    """Parse an item at a time, which gives each its line and lets other threads run."""
    cursor = Cursor(pieces, parser)
    if cursor.next_character() == "{":
        yield from _read_first_object(cursor, parser)
    while cursor.next_character():
        values = _items(cursor, parser.report) if cursor.take("[") else [_placed(cursor)]
        for line, value in values:
            if not parser.skips_repeated_key(line):
                yield line, value


def _placed(cursor: Cursor) -> tuple[int, Any]:
    line = cursor.line
    return line, cursor.value()


def _items(cursor: Cursor, report: SourceReport) -> Parsed:
    """Those of the array that has just been opened."""
    line = cursor.line
    while not cursor.take("]"):
        if not cursor.next_character():
            raise report.error_on_line(line, "the array is not closed. Was the file cut short?")
        line, value = _placed(cursor)
        yield line, value


def _read_first_object(cursor: Cursor, parser: Parser) -> Parsed:
    line = cursor.line
    try:
        value = cursor.value(MAX_ROW_BYTES)
    except TooLarge:
        yield from _read_large_object(cursor, parser)
        return
    if not parser.skips_repeated_key(line):
        yield from _rows_of_first(value, line, cursor, parser.report)


def _rows_of_first(value: Json, line: int, cursor: Cursor, report: SourceReport) -> Parsed:
    """If nothing follows the first object, it may be a wrapper around the rows."""
    return [(line, value)] if cursor.next_character() else _unwrapped(value, line, report)


def _read_large_object(cursor: Cursor, parser: Parser) -> Parsed:
    """Gives the rows that `_unwrapped` would, without waiting for the object's end."""
    report = parser.report
    line = cursor.line
    members: Json = {}
    holder = None
    for key in _keys(cursor):
        may_hold_rows = key in _WRAPPERS or not (members or holder or key in ("prompt", "messages"))
        if not (may_hold_rows and cursor.take("[")):
            members[key] = cursor.value()
            continue
        if holder:
            raise _several_lists([holder, key], line, report)
        holder = key
        report.unit = "row"
        for number, (_, row) in enumerate(_items(cursor, report), 1):
            if not parser.skips_repeated_key(number):
                yield number, row
    if holder is None:
        yield from _rows_of_first(members, line, cursor, report)
    elif members and holder not in _WRAPPERS:
        raise report.error_on_line(line, f"{holder!r} is not all that it holds. {_SAVE_ROWS}")


def _keys(cursor: Cursor) -> Iterator[str]:
    """Those of the object that is next. The caller moves over each one's value."""
    cursor.take("{")
    while not cursor.take("}"):
        key = cursor.value()
        if not (isinstance(key, str) and cursor.take(":")):
            raise cursor.error(cursor.line, "not valid JSON (a key and a colon must come here)")
        yield key


def _several_lists(keys: list[str], line: int, report: SourceReport) -> Exception:
    named = " and ".join(map(repr, keys))
    return report.error_on_line(line, f"{named} each hold rows. Give each its own file.")


def _unwrapped(document: Json, line: int, report: SourceReport) -> Parsed:
    """The rows of a file that holds one object: the list inside it, or else the object itself."""
    cells = list(document.values())
    lists = [
        key
        for key, cell in document.items()
        if isinstance(cell, list)
        and (key in _WRAPPERS or (len(cells) == 1 and key != "prompt"))
        and not _is_conversation(cell)
    ]
    if lists and "prompt" not in document:
        if len(lists) > 1:
            raise _several_lists(lists, line, report)
        report.unit = "row"
        return enumerate(document[lists[0]], 1)
    if _are_columns(cells):
        raise report.error_on_line(line, f"the file seems to hold columns, not rows. {_SAVE_ROWS}")
    return [(line, document)]


def _is_conversation(cell: Any) -> bool:
    """Whether these are messages in chat's form or in ShareGPT's, and so all one row's."""
    are_turns = isinstance(cell, list) and bool(cell) and all(map(_is_turn, cell))
    return are_turns or is_messages(cell)


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and {"from", "value"} <= item.keys()


def _are_columns(cells: list[Any]) -> bool:
    """Whether these are objects keyed by row number, or lists of one length."""
    if all(isinstance(cell, dict) and cell and all(map(str.isdigit, cell)) for cell in cells):
        return bool(cells)
    sizes = {len(cell) if isinstance(cell, list) else 0 for cell in cells}
    return len(sizes) == 1 and sizes.pop() > 1 and not any(map(_is_conversation, cells))
