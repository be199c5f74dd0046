"""Reads Parquet files and Hugging Face datasets, whose typed cells become plain JSON values."""

import base64
import datetime
import math
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

from rftkit.errors import UsageError
from rftkit.tasks.report import Report
from rftkit.tasks.rows import Parsed

_BATCH_ROWS = 4096


def read_parquet(data: bytes, report: Report) -> Parsed:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        yield from _rows(file.iter_batches(_BATCH_ROWS), report)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"{report.name} is not a readable Parquet file: {error}") from None


def read_dataset(source: str, split: str, report: Report) -> Parsed:
    """Read `hf://owner/name?config=...&split=...&revision=...`."""
    name, _, query = source.removeprefix("hf://").removeprefix("datasets/").partition("?")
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


def _rows(batches: Iterable[Any], report: Report) -> Parsed:
    report.unit = "row"
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
    for number, row in enumerate(rows, 1):
        yield number, _json_value(row, number, report)


def _json_value(value: Any, number: int, report: Report) -> Any:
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
