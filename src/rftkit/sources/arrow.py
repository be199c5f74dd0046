"""Reads Parquet files and Hugging Face datasets, whose typed cells become plain JSON values."""

import base64
import datetime
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any
from urllib.parse import parse_qsl

from rftkit.errors import UsageError
from rftkit.sources.report import SourceReport
from rftkit.sources.rows import Parsed

HUB = "hf://"

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def read_parquet(file: IO[bytes], report: SourceReport) -> Parsed:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        yield from _rows(table.iter_batches(_BATCH_ROWS, use_threads=False), report)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{report.name} is not a readable Parquet file: {error}") from None


def read_dataset(source: str, split: str, report: SourceReport) -> Parsed:
    """Read `hf://owner/name?config=...&split=...&revision=...`."""
    name, _, query = source.removeprefix(HUB).removeprefix("datasets/").partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    if not name or options.keys() - {"config", "split", "revision"}:
        raise UsageError(
            f"Write {source} as hf://owner/name, then any of config, split and revision, "
            "for example hf://openai/gsm8k?config=main&split=test"
        )
    try:
        import datasets
    except ModuleNotFoundError:
        raise UsageError(f"Reading {source} needs datasets. Run: pip install datasets") from None
    try:
        dataset = datasets.load_dataset(
            name,
            options.get("config"),
            split=options.get("split") or split,
            revision=options.get("revision"),
        )
    except Exception as error:  # The library's errors have no common base.
        raise UsageError(
            f"Could not load {source}: {error}\nChoose a config or a split by adding "
            "?config=NAME&split=NAME. A private dataset needs HF_TOKEN."
        ) from None
    return _rows(dataset.with_format("arrow").iter(_BATCH_ROWS), report)


def _rows(batches: Iterable[Any], report: SourceReport) -> Parsed:
    report.unit = "row"
    number = 0
    for batch in batches:
        columns = {field.name: _Shape(field.type) for field in batch.schema}
        # A writer that has Arrow's JSON type uses it for objects whose keys differ, and pads none.
        is_padded = not any(each.is_json for shape in columns.values() for each in shape.walk())
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            number += 1
            cells = {name: columns[name].restore(cell, is_padded) for name, cell in row.items()}
            yield number, _json_value(cells, number, report)


class _Shape:
    """What an Arrow type says about the JSON that its cells were made from."""

    def __init__(self, kind: Any) -> None:
        import pyarrow

        self.is_json = isinstance(kind, pyarrow.JsonType)
        self._is_always_null = pyarrow.types.is_null(kind)
        self._fields: dict[str, _Shape] = {}
        self._item: _Shape | None = None
        if pyarrow.types.is_struct(kind):
            self._fields = {field.name: _Shape(field.type) for field in kind}
        elif pyarrow.types.is_map(kind):
            self._item = _Shape(kind.item_type)
        elif pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
            self._item = _Shape(kind.value_type)

    def walk(self) -> Iterator["_Shape"]:
        yield self
        for shape in [self._item] if self._item else self._fields.values():
            yield from shape.walk()

    def restore(self, cell: Any, is_padded: bool) -> Any:
        """The cell with its JSON parsed, and without the keys that only other rows gave it."""
        if cell is None:
            return None
        if self.is_json:
            with suppress(ValueError, RecursionError):
                return json.loads(cell)
        if self._fields:
            return {
                name: shape.restore(cell[name], is_padded)
                for name, shape in self._fields.items()
                if cell[name] is not None or shape._is_always_null or not is_padded
            }
        if self._item and isinstance(cell, dict):
            return {key: self._item.restore(item, is_padded) for key, item in cell.items()}
        if self._item:
            return [self._item.restore(item, is_padded) for item in cell]
        return cell


def _json_value(value: Any, number: int, report: SourceReport) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): _json_value(item, number, report) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item, number, report) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            report.note(number, "binary cells that are not UTF-8 text are read as base64.")
            return base64.b64encode(value).decode()
    return str(value)
