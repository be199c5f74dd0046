"""Finds the header among the records of a CSV file or a sheet, and makes rows of the rest."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain, dropwhile, islice, pairwise
from statistics import fmean
from typing import NamedTuple

from rftkit.errors import UsageError
from rftkit.sources.report import SourceReport
from rftkit.sources.rows import USUAL_PROMPT_NAMES, Parsed

Record = tuple[int, list[str]]
"""The cells of a row that is not blank, after the number of its first line."""

_SAMPLE_ROWS = 60
_NUMBER = re.compile(r"[-+]?[\d.,]+")


class UnclearHeader(UsageError):
    """A table with no row, or with several, that could name its columns."""


class Header(NamedTuple):
    """The record that names the columns, and the records `above` it, such as a title.

    `certainty` is 3 if it names the prompt column, 2 if it has a usual name for one, 1 if half
    of the rows have its width, and otherwise 0.
    """

    certainty: int
    line: int
    cells: list[str]
    above: list[Record]


def find_header(records: Iterable[Record], prompt_column: str) -> Header | None:
    """The likeliest header among the first records, or None if there are no records."""
    sample = list(islice(records, _SAMPLE_ROWS))
    if not (sample := list(dropwhile(_is_comment, sample)) or sample[-1:]):
        return None
    rows = [cells for _, cells in sample]
    words = [{cell.strip(' \t"').lower() for cell in row} for row in rows]
    # A word that comes back is a value in the data, unless a copy of the whole row comes back.
    named = [index for index, cells in enumerate(words) if prompt_column.lower() in cells]
    if named and (named[0] == 0 or all(words[index] == words[named[0]] for index in named)):
        return Header(3, *sample[named[0]], sample[: named[0]])
    index = 0
    if words[0].isdisjoint(USUAL_PROMPT_NAMES):
        usual = max(Counter(map(_filled, rows)).items(), key=lambda item: item[::-1])[0]
        # A header is one short of the data when its first column is an unnamed index.
        index = next(n for n, row in enumerate(rows) if _filled(row) + (not row[0]) >= usual)
    fitting = [len(row) == len(rows[index]) for row in rows[index:]]
    certainty = int(fmean(fitting) >= 0.5) if words[index].isdisjoint(USUAL_PROMPT_NAMES) else 2
    return Header(certainty, *sample[index], sample[:index])


def table_rows(header: Header, records: Iterable[Record], report: SourceReport) -> Parsed:
    """A row for each record below the header, which is the first of `records`."""
    _check_header(header, report)
    names = _column_names(header, report)
    records = iter(records)
    _, header_cells = next(records)
    all_named = all(names)
    for (line, cells), (next_line, _) in pairwise(chain(records, [(0, [])])):
        if len(cells) != len(names) and (len(cells) < len(names) or _filled(cells[len(names) :])):
            advice = " (put quotes around a cell that holds the separator)"
            widths = f"the header has {len(names)} columns and this row has {len(cells)}"
            report.skip(line, widths + advice * (len(cells) > len(names) and report.unit == "line"))
        elif cells == header_cells:
            report.skip(line, "it repeats the header")
        elif not next_line and _is_totals(cells):
            report.skip(line, "it is a row of totals")
        elif all_named:
            yield line, dict(zip(names, cells, strict=False))
        else:
            # Unnamed columns go last, since one in front is an index and never the prompt.
            pairs = list(enumerate(zip(names, cells, strict=False), 1))
            unnamed = {f"column_{n}": cell for n, (name, cell) in pairs if cell and not name}
            yield line, {name: cell for _, (name, cell) in pairs if name} | unnamed


def _check_header(header: Header, report: SourceReport) -> None:
    if header.certainty < 2 and any(map(_looks_like_data, header.cells)):
        raise report.error(
            header.line,
            "this looks like a task, not like column names. Add a first line that names the "
            "columns, one of them 'prompt', or name the prompt's column in `tasks.prompt_column`.",
            UnclearHeader,
        )
    for line, cells in header.above:
        if _filled(cells) >= max(2, _filled(header.cells)):
            raise report.error(
                line,
                f"either this {report.unit} or {report.unit} {header.line} could be the header. "
                "Delete what is above the header, or name the prompt's column in "
                "`tasks.prompt_column`.",
                UnclearHeader,
            )
    if header.above:
        report.note(header.line, "this is taken as the header, and the text above it is ignored.")


def _column_names(header: Header, report: SourceReport) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    names = [name[1:-1] if name[:1] == name[-1:] == '"' else name for name in names]
    while names and not names[-1]:
        names.pop()
    # Whoever typed `Prompt` capitalised the other names in the same way, except camelCase ones.
    if "prompt" not in names and "prompt" in map(str.lower, names):
        names = [
            name if re.search(r"[a-z][A-Z]", name) and name.lower() != "prompt" else name.lower()
            for name in names
        ]
        report.note(header.line, f"the columns are read as {', '.join(filter(None, names))}.")
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise report.error(header.line, f"{count} columns are named {name!r}. Rename them.")
    return names


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_comment(record: Record) -> bool:
    first = record[1][0]
    # A lone "#" is the name of a column of row numbers.
    return first.startswith("#") and first.strip() != "#" and _filled(record[1]) == 1


def _is_totals(cells: list[str]) -> bool:
    sums = [cell for cell in cells[1:] if cell]
    is_labelled = cells[0].strip().lower() in ("total", "totals", "grand total")
    return is_labelled and bool(sums) and all(map(_NUMBER.fullmatch, sums))


def _looks_like_data(cell: str) -> bool:
    cell = cell.strip()
    return bool(_NUMBER.fullmatch(cell)) or len(cell.split()) > 4 or cell.endswith(("?", "!"))
