"""A file is read a piece at a time, and gives the same rows wherever the pieces end."""

import gzip
import json
import os
import threading
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rftkit import console
from rftkit.errors import UsageError
from rftkit.sources import Source, SourceReport, json_files, text
from rftkit.sources.json_files import read_json

ROWS = [{"prompt": f"Café \U0001f600 {n}", "n": -1.5e-7 * n, "ok": [True, None]} for n in range(60)]
LAYOUTS = {
    "lines": lambda rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
    "array": lambda rows: json.dumps(rows, indent=1),
    "array on one line": json.dumps,
    "a row a line": lambda rows: "[" + ",\n".join(map(json.dumps, rows)) + "]",
    "wrapped": lambda rows: json.dumps({"version": 1, "data": rows, "meta": {"page": 1}}),
    "one list": lambda rows: json.dumps({"resourceSpans": rows}, indent=1),
    "objects": lambda rows: "\n// next\n".join(json.dumps(row, indent=1) for row in rows),
}


def read(path):
    report = SourceReport(str(path))
    return list(Source(str(path), "transcript").rows(report)), report.warnings()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 7)
    monkeypatch.setattr(json_files, "MAX_ROW_BYTES", 400)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_and_places_do_not_depend_on_the_pieces(layout, tmp_path, request):
    path = tmp_path / "t.json"
    path.write_bytes(LAYOUTS[layout](ROWS).replace("\n", "\r\n").encode("utf-8-sig"))
    whole = read(path)
    assert [row for _, row in whole[0]] == ROWS
    request.getfixturevalue("small_pieces")
    assert read(path) == whole


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([*'{}[]",:\n #-.e1', "true", '"a"', '"\\u00e9"', '{"a": 12345}'])),
    st.integers(1, 9),
)
def test_nor_does_what_is_said_of_a_broken_document(parts, size):
    def outcome(pieces):
        report = SourceReport("t")
        try:
            return list(read_json(iter(pieces), report)), report.warnings()
        except UsageError as error:
            return str(error)

    document = "[\n" + "".join(parts) + " " * 20
    pieces = [document[at : at + size] for at in range(0, len(document), size)]
    # Past the lines that show the form, the rest comes in pieces.
    assert outcome(["\n" * 60, *pieces]) == outcome(["\n" * 60 + document])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"train": ROWS, "test": ROWS}), "'train' and 'test' each hold rows"),
        (json.dumps({"question": ["q"] * 200, "answer": ["a"] * 200}), "orient='records'"),
        (json.dumps({"data": ROWS})[:-2], "line 1: the array is not closed"),
        (json.dumps({"data": ROWS})[:-1], "line 1: this is not valid JSON"),
        (json.dumps(["a" * 998, 1]).replace("1", "x"), "line 1: .* at column 1004"),
    ],
    ids=range(5),
)
def test_a_large_document_that_is_not_rows_is_explained(content, message, tmp_path, small_pieces):
    (tmp_path / "t.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "t.json")


def test_a_large_object_that_wraps_nothing_is_one_row(tmp_path, small_pieces):
    row = {"messages": [{"role": "user", "content": "a"}] * 99, "observations": ROWS}
    (tmp_path / "t.json").write_text(json.dumps(row))
    assert read(tmp_path / "t.json") == ([(1, row)], [])


def test_a_late_byte_that_is_not_utf8_is_named_by_its_line(tmp_path, small_pieces):
    (tmp_path / "t.jsonl").write_bytes(LAYOUTS["lines"](ROWS).encode() + b'"\xa3"')
    with pytest.raises(UsageError, match="line 61, is not UTF-8"):
        read(tmp_path / "t.jsonl")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("layout", ["lines", "array on one line", "wrapped"])
def test_memory_does_not_grow_with_the_file(layout, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 2**16)
    monkeypatch.setattr(json_files, "MAX_ROW_BYTES", 2**18)
    path = tmp_path / "t.json"
    path.write_bytes(pack(LAYOUTS[layout]([{"prompt": "x" * 10_000}] * 2000).encode()))
    tracemalloc.start()
    try:
        count = sum(1 for _ in Source(str(path), "transcript").rows(SourceReport(str(path))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000 and peak < 3 * 2**20


def test_the_first_row_comes_before_the_file_has_ended(tmp_path):
    os.mkfifo(pipe := tmp_path / "t.jsonl")
    has_first = threading.Event()

    def write():
        with pipe.open("w") as file:
            file.write('{"prompt": "x"}\n' * 200_000)
            file.flush()
            file.write('"late"' if has_first.wait(30) else '"too late"')

    threading.Thread(target=write).start()
    rows = iter(Source(str(pipe), "transcript").rows(SourceReport(str(pipe))))
    next(rows)
    has_first.set()
    assert list(rows)[-1] == (200_001, "late")


def test_a_long_read_says_how_far_it_is(tmp_path, monkeypatch, capsys):
    (tmp_path / "t.jsonl").write_text('"a"\n"b"\n')
    read(tmp_path / "t.jsonl")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(console, "TALLY_SECONDS", 0)
    read(tmp_path / "t.jsonl")
    assert f"Read 2 rows of {tmp_path / 't.jsonl'} so far." in capsys.readouterr().err
