"""Reads one sheet of an Excel or OpenDocument workbook, with each cell as text, as in CSV."""

import datetime
import io
from collections.abc import Iterator

import python_calamine as calamine

from rftkit.errors import UsageError
from rftkit.sources.report import SourceReport
from rftkit.sources.rows import Parsed
from rftkit.sources.tables import Record, find_header, table_rows

MAX_CELLS = 20_000_000


def read_workbook(data: bytes, report: SourceReport, prompt_column: str) -> Parsed:
    """Read the visible sheet with the likeliest header, and the first such sheet in a tie."""
    report.unit = "row"
    try:
        book = calamine.load_workbook(io.BytesIO(data))
        shown = [s for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
        sheets = [book.get_sheet_by_name(each.name) for each in shown]
    except calamine.CalamineError as error:
        raise UsageError(
            f"{report.name} is not a readable workbook ({error}). Save the sheet as CSV. "
            "If it is a zip archive, unpack it."
        ) from None
    tables = [(s, h) for s in sheets if (h := find_header(_records(s, report), prompt_column))]
    if not tables:
        return []
    sheet, header = max(tables, key=lambda table: table[1].certainty)
    if others := ", ".join(repr(other.name) for other, _ in tables if other is not sheet):
        report.notices.append(f"{report.name}: the sheet {sheet.name!r} is read, and not {others}.")
    for (top, _), (bottom, _) in sheet.merged_cell_ranges or []:
        if header.line <= top < bottom:
            report.note(top + 1, "a merged cell counts in its first row only. Unmerge and fill it.")
    return table_rows(header, (r for r in _records(sheet, report) if r[0] >= header.line), report)


def _records(sheet: calamine.CalamineSheet, report: SourceReport) -> Iterator[Record]:
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > MAX_CELLS:
        problem = f"the sheet {sheet.name!r} spans more than {MAX_CELLS:,} cells. Trim it."
        raise report.error(last_row + 1, problem)
    for number, row in enumerate(sheet.to_python(skip_empty_area=False), 1):
        if "".join(cells := list(map(_as_text, row))).strip():
            yield number, cells


def _as_text(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):  # A spreadsheet shows 15 digits, which hides binary rounding.
        return str(int(cell)) if cell.is_integer() and abs(cell) <= 2**53 else f"{cell:.15g}"
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return str(cell).replace("\r\n", "\n")
