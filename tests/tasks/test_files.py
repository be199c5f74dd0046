"""Task files as people bring them read as the clean file does, or say what is wrong and where."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rftkit.errors import UsageError
from rftkit.sources import files
from rftkit.tasks import read_rows

ROWS = [
    {"prompt": "Café, or tea?", "answer": "007"},
    {"prompt": 'Say "hi"\nand go', "answer": "1.50"},
    {"prompt": "Third", "answer": ""},
]
CSV = 'prompt,answer\n"Café, or tea?",007\n"Say ""hi""\nand go",1.50\nThird,\n'
BODY = CSV.partition("\n")[2]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES) + "\n"
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([list(rows[0]), *(map(row.get, rows[0]) for row in rows)])
    return out.getvalue()


@pytest.mark.parametrize(("name", "text"), [("t.csv", CSV), ("t.jsonl", JSONL), ("t.json", ARRAY)])
@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda text: text.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="crlf"),
        pytest.param(lambda text: text.replace("\n", "\r"), id="cr"),
        pytest.param(lambda text: f"\n{text}\n  \n\n", id="blank lines"),
        pytest.param(lambda text: f"```text\n{text}\n```\n", id="fenced"),
        pytest.param(lambda text: gzip.compress(text.encode()), id="gzip"),
    ],
)
def test_however_it_was_saved(read, name, text, save):
    assert read(name, save(text)).rows == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_table_in_another_encoding(read, encoding):
    assert read("t.csv", table(ROWS).encode(encoding)).rows == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", table(ROWS, delimiter=";")),
        ("t.tsv", table(ROWS, delimiter="\t")),
        ("T.CSV", table(ROWS, delimiter="|", quoting=csv.QUOTE_ALL)),
        ("t.csv", "sep=;\n" + table(ROWS, delimiter=";")),
        ("t.csv", "# Exported today\n" + CSV + ",\n,\n"),
        ("t.csv", 'prompt, answer\n"Café, or tea?", 007\n"Say ""hi""\nand go", "1.50"\nThird, \n'),
        ("t.csv", table([{"": "", **row, " ": ""} for row in ROWS])),
        ("t.json", JSONL),
        ("t.jsonl", ARRAY),
        ("t.txt", JSONL),
        ("t.jsonl", "// note\n" + ",\n".join(LINES)),
        ("t.jsonl", f"{LINES[0]}{LINES[1]}\n\ufeff{LINES[2]}"),
        ("t.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("t.jsonl", JSONL.replace('"prompt"', '"Prompt"')),
        ("t.json", "[\n" + ",\n".join(LINES) + ",\n]"),
        ("t.json", json.dumps({"version": 1, "data": ROWS})),
    ],
)
def test_layouts_that_need_no_remark(read, name, text):
    found = read(name, text)
    assert (found.rows, found.warnings) == (ROWS, [])


@pytest.mark.parametrize(
    ("content", "remark"),
    [
        ("My tasks; March\n\n" + CSV, "line 3: this is taken as the header"),
        ("Report,\n,\n" + CSV, "line 3: this is taken as the header"),
        ("Prompt ,ANSWER\n" + BODY, "line 1: the columns are read as prompt, answer"),
        (CSV + "Total,8.5\n", "line 6: skipped, as it is a row of totals"),
        (CSV + "prompt,answer\n", "line 6: skipped, as it repeats the header"),
    ],
)
def test_guesses_are_told(read, content, remark):
    found = read("t.csv", content)
    assert found.rows == ROWS
    (warning,) = found.warnings
    assert warning.startswith(f"t.csv, {remark}")


@pytest.mark.parametrize(
    ("name", "bad", "reason"),
    [
        ("t.csv", "a, b,c", "2 columns and this row has 3"),
        ("t.csv", "alone", "2 columns and this row has 1"),
        ("t.csv", '"unclosed,1', "quotes do not match"),
        ("t.csv", " ,1", "'prompt' is missing or empty"),
        ("t.jsonl", '{"prompt": "cut', "not valid JSON"),
        ("t.jsonl", '{"prompt": "a"} and more', "extra text"),
        ("t.jsonl", "42", "not an object"),
        ("t.jsonl", '{"answer": 1}', "'prompt' is missing or empty"),
        ("t.jsonl", '{"prompt": [{"role": "user"}]}', "'prompt' is missing or empty"),
        ("t.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
        ("t.jsonl", '{"prompt": "\\ud83d"}', "cannot be sent as JSON"),
        pytest.param("t.jsonl", '{"prompt":' + "[" * 70 + "]" * 70 + "}", "nested", id="deep"),
        pytest.param("t.jsonl", '{"prompt":' + "[" * 100_000, "nested", id="bottomless"),
    ],
)
def test_a_bad_row_is_skipped_with_its_line(read, name, bad, reason):
    header, body, line = ("prompt,answer\n", BODY, 2) if name == "t.csv" else ("", JSONL, 1)
    found = read(name, f"{header}{bad}\n{body}")
    assert found.rows == ROWS
    (warning,) = found.warnings
    assert warning.startswith(f"{name}, line {line}: skipped") and reason in warning


def test_a_bad_item_of_an_array_is_skipped_with_its_line(read):
    found = read("t.json", '[\n{"prompt": "a"},\n\nnull,\n"b"\n]')
    assert found.rows == [{"prompt": "a"}, {"prompt": "b"}]
    assert found.warnings[0].startswith("t.json, line 4: skipped")


def test_many_bad_rows_make_few_warnings(read):
    warnings = read("t.jsonl", JSONL + "{oops\n" * 5000).warnings
    assert len(warnings) == 21 and "5,000 rows were skipped" in warnings[-1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "t.csv has no tasks"),
        ("t.parquet", "", "has no tasks"),
        ("t.csv", "prompt,answer\n", "has no tasks"),
        ("t.json", "[]", "has no tasks"),
        ("t.jsonl", "{'prompt': 'a'}\n{'prompt': 'b'}\n", "line 1: this is not valid JSON"),
        ("t.csv", "prompt,answer\n,1\n", "no usable task. At line 2"),
        ("t.csv", "prompt,a,a\nx,1,2\n", "line 1: 2 columns are named 'a'"),
        ("t.csv", "prompt,prompt\nx,1\n", "line 1: 2 columns are named 'prompt'"),
        ("t.csv", "What is 1+1?,2\nWhat is 2+2?,4\n", "line 1: this looks like a task"),
        ("t.csv", "Details,Values\n" + CSV, "line 1: either this line or line 2"),
        pytest.param("t.csv", "prompt,a\n" + 'x","y\n' * 20_000, "many quotes", id="quotes"),
        ("t.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "line 3: this is not valid JSON"),
        ("t.json", '[\n{"prompt": "a"},\n', "cut short"),
        ("t.json", '{"train": ["a"], "test": ["b"]}', "'train' and 'test' each hold rows"),
        ("t.json", '{"prompt": {"0": "a", "1": "b"}}', "orient='records'"),
        ("t.json", '{"prompt": ["a", "b"], "answer": [1, 2]}', "columns, not rows"),
        ("t.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "damaged gzip"),
        ("t.xlsx", b"PK\x03\x04...", "Save the sheet as CSV"),
        ("t.parquet", b"PAR1 nothing", "not a readable Parquet file"),
        ("t.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_what_cannot_be_read_is_explained(read, name, content, message):
    with pytest.raises(UsageError) as caught:
        read(name, content)
    assert message in str(caught.value) and name in str(caught.value)


def test_sources_that_are_not_files(tmp_path):
    for source, message in [
        ("none.csv", "none.csv does not exist"),
        ("owner/dataset", "write hf://owner/dataset"),
        (".", "Is a directory"),
        ("http://127.0.0.1/t.csv", "Download"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_rows(source, root=tmp_path)


def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(UsageError, match="holds more than"):
        read("t.csv.gz", gzip.compress(b"prompt\n" + b"a\n" * 1000))


def test_one_column_keeps_its_commas_and_quotes(read):
    found = read("t.csv", 'prompt\nHello, world\n"Yes, quoted"\n"Hi" means what, exactly\n')
    expected = ["Hello, world", "Yes, quoted", '"Hi" means what, exactly']
    assert [row["prompt"] for row in found.rows] == expected


def test_a_long_cell_is_read(read):
    rows = [{"prompt": "x\n" * 200_000, "n": "1"}]
    assert read("t.csv", table(rows)).rows == rows


def test_names_stay_as_typed_beside_a_plain_prompt(read):
    assert read("t.csv", "prompt,Answer\na,b\n").rows == [{"prompt": "a", "Answer": "b"}]
    assert read("t.csv", "Prompt,userId\na,b\n").rows == [{"prompt": "a", "userId": "b"}]


def test_without_a_prompt_column_the_first_is_used_and_named(read):
    found = read("t.jsonl", '{"q": "a", "n": 1}\n{"n": 2, "q": "b"}\n')
    assert [next(iter(row.items())) for row in found.rows] == [("q", "a"), ("q", "b")]
    assert found.prompt_column == "q" and "the first, 'q'" in found.warnings[0]
    indexed = read("t.csv", "Title\n,sentence,label\n0,a,x\n1,b,y\n")
    assert (indexed.prompt_column, len(indexed.rows)) == ("sentence", 2)


def test_the_prompt_column_can_be_chosen(read):
    found = read("t.csv", "id,Ask\n1,Why\n", prompt_column="ask")
    assert (found.rows, found.warnings) == ([{"id": "1", "Ask": "Why", "prompt": "Why"}], [])
    with pytest.raises(UsageError, match="no column 'question', only 'id', 'Ask'"):
        read("t.csv", "id,Ask\n1,Why\n", prompt_column="question")


def test_conversations_become_the_prompt_without_their_answer(read):
    asked = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    answered = [*asked, {"role": "assistant", "content": "A"}]
    verl = {"data_source": "x", "prompt": asked, "reward_model": {"ground_truth": "4"}}
    text = "\n".join(map(json.dumps, [asked, {"id": 1, "messages": answered}, verl]))
    expected = [{"prompt": asked}, {"prompt": asked, "id": 1, "messages": answered}, verl]
    assert read("t.jsonl", text).rows == expected
    assert read("t.jsonl", json.dumps({"messages": asked})).rows[0]["prompt"] == asked


def test_numbers_that_json_cannot_carry_are_told(read):
    found = read("t.jsonl", f'{{"prompt": "a", "big": {10**30}, "gap": NaN, "n": {2**63}}}')
    assert found.rows == [{"prompt": "a", "big": str(10**30), "gap": None, "n": 2**63}]
    assert found.warnings == [
        "t.jsonl, line 1: whole numbers beyond 64 bits are read as text.",
        "t.jsonl, line 1: NaN and infinity are read as null.",
    ]


@pytest.mark.parametrize("delimiter", "\t,;")
def test_rows_between_two_stray_quotes_are_not_joined_in_silence(read, delimiter):
    text = 'prompt|team\n"Hi there|billing\nRefund me|billing\nScreen is 27"|shipping\n'
    (warning,) = read("t.csv", text.replace("|", delimiter)).warnings
    assert warning.startswith("t.csv, line 2: a quote opens here and closes on a later line")


def test_a_letter_in_a_cell_is_not_taken_for_several_rows(read):
    rows = [{"prompt": "Hello,\nmy order, sadly, is late", "team": "shipping"}]
    found = read("t.csv", table(rows))
    assert (found.rows, found.warnings) == (rows, [])


def test_quotes_that_would_not_match_under_another_delimiter_are_text(read):
    found = read("t.tsv", "prompt\ta\n" + 'x","y\t1\n' * 2000)
    assert found.rows == [{"prompt": 'x","y', "a": "1"}] * 2000


def test_a_cell_of_many_lines_past_the_limit_is_refused_for_its_size(read):
    huge = {"prompt": ("x" * 999 + ",y\n") * 17_500, "answer": "1"}
    found = read("t.csv", table([huge, *ROWS]))
    assert found.rows == ROWS
    assert found.warnings == ["t.csv, line 2: skipped, as it is larger than 16 MiB."]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("Ask\nHi, you\nBye\nThanks\n", {"Ask": "Hi, you"}),
        ("# Exported, today\nAsk\nHi\nBye\n", {"Ask": "Hi"}),
        ("Ask;tags, all\nHi;a\nBye;b\nWell, yes;c\n", {"Ask": "Hi", "tags, all": "a"}),
        ("Ask|team\nHi|a\nragged\nBye|b\n", {"Ask": "Hi", "team": "a"}),
    ],
)
def test_the_delimiter_is_found_without_a_known_column_name(read, text, row):
    assert read("t.csv", text).rows[0] == row


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("t.jsonl", '{"id": "simple_0", "question": [[{"role": "user"}]]}', "question"),
        ("t.csv", "ID,Body,Question\nchal-1,Ann has 2.,How many?\n", "Question"),
        ("t.csv", "case,text\nA-1,Hello\n", "text"),
        ("t.csv", "ticketId,team,message\n7,billing,Refund me\n", "message"),
    ],
)
def test_an_id_for_a_prompt_is_a_problem_that_names_the_setting(read, name, text, column):
    found = read(name, text)
    (problem,) = found.problems
    assert found.warnings == [problem] and f'`tasks.prompt_column = "{column}"`' in problem
    assert read(name, text, prompt_column=column).warnings == []


@pytest.mark.parametrize(
    "text", ["instruction,input\nAdd these,1 2\n", "word,meaning\ncat,a pet\n", "id,level\n1,2\n"]
)
def test_a_first_column_that_may_be_the_prompt_is_no_problem(read, text):
    found = read("t.csv", text)
    assert found.problems == [] and "Set `tasks.prompt_column` to choose" in found.warnings[0]


@pytest.mark.parametrize(
    "result",
    [
        {"role": "tool", "tool_call_id": "c", "content": "4"},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "4"}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c"}}]},
    ],
)
def test_a_transcript_given_as_a_task_is_told_to_leak_its_answer(read, result):
    asked, answer = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}
    call = {"role": "assistant", "tool_calls": [{"id": "c"}]}
    rows = [{"messages": [asked, call]}, {"messages": [asked, call, result, answer]}]
    (warning,) = read("t.jsonl", "\n".join(map(json.dumps, rows))).warnings
    assert warning.startswith("t.jsonl, line 2: the prompt holds a tool call and its result")
    assert "leak the answer" in warning and "before its first assistant turn" in warning


@pytest.mark.parametrize(("depth", "kept"), [(63, 2), (64, 1)])
def test_a_row_may_be_nested_64_deep(read, depth, kept):
    deep = '{"prompt": "a", "x": ' + "[" * depth + "]" * depth + "}"
    assert len(read("t.jsonl", f'{deep}\n"b"').rows) == kept


CELL = st.text(st.sampled_from('ab 07,;\t|"\n#é\u2028'), max_size=12)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.fixed_dictionaries({"prompt": CELL.filter(str.strip), "x": CELL}), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_whatever_a_spreadsheet_writes_comes_back(read, rows, separator):
    assert read("t.csv", table(rows, delimiter=separator)).rows == rows


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    st.lists(st.sampled_from([*'{}[]",;:\n\t#1 \0', "prompt", '"prompt"', '"role"', '"messages"'])),
    st.sampled_from(["t.csv", "t.json"]),
)
def test_nonsense_gives_rows_or_a_message(read, pieces, name):
    try:
        found = read(name, "".join(pieces))
    except UsageError as error:
        assert name in str(error)
    else:
        assert all(found.prompt_column in row for row in found.rows)
