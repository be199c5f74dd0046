"""Workbooks give the rows that the same table gives as CSV."""

import datetime
import io

import openpyxl
import pytest

from rftkit.errors import UsageError
from rftkit.sources import files

TABLE = [["prompt", "answer"], ["Why?", 7]]
ROWS = [{"prompt": "Why?", "answer": "7"}]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def saved(book):
    book.save(out := io.BytesIO())
    return out.getvalue()


def test_cells_become_text(read):
    cells = [
        ("007", "007"),
        (7.0, "7"),
        (1234567890123456, "1234567890123456"),
        (0.1 + 0.7, "0.8"),
        (True, "TRUE"),
        (None, ""),
        (datetime.date(2024, 2, 1), "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "2024-02-01T09:30:00"),
        (datetime.time(9, 30), "09:30:00"),
        ('Zażółć, "a"\nb', 'Zażółć, "a"\nb'),
    ]
    found = read("t.xlsx", saved(workbook(a=[TABLE[0], *(["Q", cell] for cell, _ in cells)])))
    assert ([row["answer"] for row in found.rows], found.warnings) == ([t for _, t in cells], [])


def test_a_title_margins_and_bad_rows_are_told_by_row_number(read):
    rows = [[], ["Tasks"], *([None, *row] for row in [*TABLE, [], [None, 1]])]
    found = read("t.xlsx", saved(workbook(a=rows)))
    assert (found.rows, found.source, found.places) == (ROWS, "t.xlsx, row", [4])
    assert found.warnings == [
        "t.xlsx, row 3: this is taken as the header, and the text above it is ignored.",
        "t.xlsx, row 6: skipped, as its 'prompt' is missing or empty.",
    ]


def test_the_visible_sheet_with_a_prompt_is_read_and_the_others_are_named(read):
    other = [["prompt"], ["Other"]]
    book = workbook(notes=[["Read me"]], old=other, empty=[], tasks=TABLE, more=other)
    book["old"].sheet_state = "hidden"
    found = read("t.xlsx", saved(book))
    assert found.rows == ROWS
    assert found.warnings == ["t.xlsx: the sheet 'tasks' is read, and not 'notes', 'more'."]


def test_a_cell_merged_over_several_rows_is_told(read):
    book = workbook(a=[*TABLE, ["How?"]])
    book["a"].merge_cells("B2:B3")
    (warning,) = read("t.xlsx", saved(book)).warnings
    assert warning.startswith("t.xlsx, row 2: a merged cell counts in its first row only")


def test_an_empty_workbook_has_no_tasks(read):
    with pytest.raises(UsageError, match=r"t\.xlsx has no tasks"):
        read("t.xlsx", saved(workbook(a=[])))


@pytest.mark.parametrize(
    ("far", "message"), [("XFD1048576", "Cell limit exceeded"), ("Z9", "more than 100 cells")]
)
def test_a_sheet_that_spans_too_many_cells_is_refused(read, monkeypatch, far, message):
    monkeypatch.setattr("rftkit.sources.workbooks.MAX_CELLS", 100)
    book = workbook(a=TABLE)
    book["a"][far] = "x"
    with pytest.raises(UsageError, match=message):
        read("t.xlsx", saved(book))


def test_the_size_limit_counts_a_workbook_unpacked(read, monkeypatch):
    data = saved(workbook(a=[*TABLE, ["x" * 30_000]]))
    monkeypatch.setattr(files, "MAX_BYTES", len(data) + 1)
    with pytest.raises(UsageError, match="holds more than"):
        read("t.xlsx", data)
