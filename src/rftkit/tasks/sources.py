"""Reads a task source, choosing its reader by its content."""

import io
import re
import zipfile
from contextlib import suppress
from pathlib import Path, PurePosixPath

from rftkit.errors import UsageError
from rftkit.tasks.arrow import read_dataset, read_parquet
from rftkit.tasks.csv_files import read_csv
from rftkit.tasks.fetching import Kind, check_size, fetch
from rftkit.tasks.json_files import read_json
from rftkit.tasks.report import Report
from rftkit.tasks.rows import Parsed, Rows, usable_rows
from rftkit.tasks.text import decode_table, decode_text

_START_BYTES = 4096
_JSON_START = re.compile(r'\s*(```\w*\s*)?(\{\s*"|\[\s*[{"])')
_MARKDOWN_FENCE = re.compile(r"\s*```\w*[ \t]*(?=\n)")


def read_rows(
    source: str | Path,
    *,
    root: Path = Path(),
    prompt_column: str | None = None,
    encoding: str | None = None,
    split: str = "train",
) -> Rows:
    """Read a file under `root`, an `s3://` object or an `hf://` dataset.

    A bad row is skipped with a warning. A source with no usable row is a `UsageError`.
    `split` is the one to read from a dataset whose address names none.
    """
    source = str(source)
    report = Report(source)
    try:
        if source.startswith("hf://"):
            return usable_rows(read_dataset(source, split, report), report, prompt_column)
        parsed = read_table(source, root, report, prompt_column or "prompt", "task", encoding)
        return usable_rows(parsed, report, prompt_column)
    except MemoryError:
        raise UsageError(f"{source} does not fit in memory. Train on a sample of it.") from None


def read_table(
    name: str, root: Path, report: Report, key_column: str, kind: Kind, encoding: str | None = None
) -> Parsed:
    """The values in a file of any format. A table's header is the row that names `key_column`."""
    data = fetch(name, root, kind)
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):  # A zip archive, or the older xls.
        from rftkit.tasks.workbooks import read_workbook

        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_size(sum(part.file_size for part in archive.infolist()), name)
        return read_workbook(data, report, key_column)
    if data.startswith(b"PAR1") or (data and suffix == ".parquet"):
        return read_parquet(data, report)

    if suffix in (".json", ".jsonl", ".ndjson") or _begins_as_json(data):
        return read_json(_tidied(decode_text(data, name, encoding or "UTF-8")), report)
    text, notice = decode_table(data, name, encoding)
    if notice:
        setting = "set `tasks.encoding` or " if kind == "task" else ""
        report.notices.append(f"{notice} If that is wrong, {setting}save as UTF-8.")
    return read_csv(_tidied(text), report, key_column)


def _begins_as_json(data: bytes) -> bool:
    """Goes by the ASCII characters alone, which are the same in nearly every encoding."""
    start = data[:_START_BYTES].replace(b"\0", b"").decode("ascii", errors="ignore")
    return bool(_JSON_START.match(start))


def _tidied(text: str) -> str:
    # Joining files with `cat` leaves their byte-order marks at the start of lines.
    text = text.replace("\n\ufeff", "\n")
    if (fence := _MARKDOWN_FENCE.match(text)) and (body := text.rstrip()).endswith("\n```"):
        text = "\n" * fence[0].count("\n") + body[fence.end() : -3]  # Lines keep their numbers.
    return text
