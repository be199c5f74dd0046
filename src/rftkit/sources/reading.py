"""Turns a source into a stream of rows, choosing each file's reader by its content."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from rftkit.console import Tally
from rftkit.errors import UsageError
from rftkit.sources.arrow import HUB, read_dataset, read_parquet
from rftkit.sources.csv_files import read_csv
from rftkit.sources.files import Files, Kind, check_size, seekable
from rftkit.sources.json_files import read_json
from rftkit.sources.report import SourceReport
from rftkit.sources.rows import Parsed
from rftkit.sources.text import decode_table, decode_text, utf8_pieces, without_fence
from rftkit.store import Store
from rftkit.store.json_lines import rollout_lines

SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet")

_START_BYTES = 4096
_JSON_START = re.compile(r'\s*(```\w*\s*)?(\{\s*"|\[\s*[{"])')
_PARQUET = b"PAR1"
# A zip archive, or the older xls.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def is_data(path: str) -> bool:
    """Whether a file in a folder is one that holds rows."""
    name = path.rpartition("/")[2].lower()
    return not name.startswith(".") and name.removesuffix(".gz").endswith(SUFFIXES)


class Source:
    """A file, a folder or a run under `root`, an `s3://` object or prefix, or an `hf://` dataset.

    Nothing is listed, fetched or decoded before it is asked for. Each row comes after its place in
    its file. The file's report has its name and the unit of places, and collects the warnings.
    """

    def __init__(self, address: str, kind: Kind, root: Path = Path()) -> None:
        self.address = address
        self.files = Files(root, kind)
        self._kind = kind
        self._tally = Tally(f"rows of {address}")

    def names(self, is_wanted: Callable[[str], bool] = is_data) -> Iterator[str]:
        """Its files, in the order of their names. A run or a dataset counts as one."""
        return self.files.under(self.address, is_wanted)

    def rows(self, report: SourceReport) -> Parsed:
        """The values in the one of its `names` that `report` is about, however large that is."""
        try:
            yield from self._counted(self._streamed(report))
        except MemoryError:
            raise UsageError(
                f"{report.name} has a row that does not fit in memory. Save it as JSON Lines, "
                "with one conversation on each line."
            ) from None

    def table(
        self,
        report: SourceReport,
        key_column: str,
        encoding: str | None = None,
        split: str = "train",
    ) -> Parsed:
        """The values in a source that is one file, which may also be CSV or a workbook.

        The header of those is the row that names `key_column`. The caller keeps all the rows, so
        the file's size is limited. `split` is for a dataset whose address names none.
        """
        name = self.address
        if name.startswith(HUB):
            yield from self._counted(read_dataset(name, split, report))
            return
        with self.files.open(name) as stream, seekable(stream, partial(check_size, name=name)) as f:
            yield from self._counted(self._any_format(f, report, key_column, encoding))

    def _counted(self, rows: Parsed) -> Parsed:
        for row in rows:
            self._tally.add()
            yield row

    def _streamed(self, report: SourceReport) -> Parsed:
        name = report.name
        if name.startswith(HUB):
            yield from read_dataset(name, "train", report)
        elif self.files.is_run(name):
            report.unit = "rollout"
            with Store.read(Path(self.files.location(name))) as store:
                yield from enumerate(map(json.loads, rollout_lines(store)), 1)
        else:
            with self.files.open(name) as stream:
                if stream.peek().startswith(_PARQUET):
                    with seekable(stream, lambda size: None) as file:
                        yield from read_parquet(file, report)
                else:
                    yield from read_json(without_fence(utf8_pieces(stream, name)), report)

    def _any_format(
        self, file: IO[bytes], report: SourceReport, key_column: str, encoding: str | None
    ) -> Parsed:
        name = self.address
        start = file.read(_START_BYTES)
        file.seek(0)
        suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
        if start.startswith(_WORKBOOKS):
            return _read_workbook(file.read(), report, key_column)
        if start.startswith(_PARQUET) or (start and suffix == ".parquet"):
            return read_parquet(file, report)
        if suffix in (".json", ".jsonl", ".ndjson") or _begins_as_json(start):
            if encoding:
                return read_json(without_fence([decode_text(file.read(), name, encoding)]), report)
            return read_json(without_fence(utf8_pieces(file, name)), report)

        text, notice = decode_table(file.read(), name, encoding)
        if notice:
            setting = "set `tasks.encoding` or " if self._kind == "task" else ""
            report.notices.append(f"{notice} If that is wrong, {setting}save as UTF-8.")
        # Joining files with `cat` leaves their byte-order marks at the start of lines.
        text = text.replace("\n\ufeff", "\n")
        return read_csv("".join(without_fence([text])), report, key_column)


def _read_workbook(data: bytes, report: SourceReport, key_column: str) -> Parsed:
    from rftkit.sources.workbooks import read_workbook

    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(sum(part.file_size for part in archive.infolist()), report.name)
    return read_workbook(data, report, key_column)


def _begins_as_json(start: bytes) -> bool:
    """Goes by the ASCII characters alone, which are the same in nearly every encoding."""
    return bool(_JSON_START.match(start.replace(b"\0", b"").decode("ascii", errors="ignore")))
