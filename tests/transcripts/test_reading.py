"""Transcripts from files in each API's form, from folders and from S3."""

import gzip
import json

import boto3
import moto
import pyarrow
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.errors import UsageError
from rftkit.transcripts import read_transcripts, to_line

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
SPEC, ARGUMENTS = {"name": "weather", "description": "Now."}, {"city": "Malmö"}
CALL = {"name": "weather", "arguments": json.dumps(ARGUMENTS, ensure_ascii=False, separators=",:")}
OPENAI = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "c1", "content": "wet"},
        {"role": "assistant", "content": "Yes."},
    ],
    "tools": [{"type": "function", "function": {**SPEC, "parameters": SCHEMA}}],
    "tool_choice": "required",
}
USE = {"name": "weather", "input": ARGUMENTS}
ANTHROPIC = {
    "system": "Be brief.",
    "messages": [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", **USE}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "wet"}],
        },
        {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
    ],
    "tools": [{**SPEC, "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
}
CONVERSE = {
    "schemaVersion": "bedrock-conversation-2024",
    "system": [{"text": "Be brief."}],
    "messages": [
        {"role": "user", "content": [{"text": "Rain?"}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c1", **USE}}]},
        {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": "wet"}]}}],
        },
        {"role": "assistant", "content": [{"text": "Yes."}]},
    ],
    "toolConfig": {
        "tools": [{"toolSpec": {**SPEC, "inputSchema": {"json": SCHEMA}}}],
        "toolChoice": {"any": {}},
    },
}


def chat(reply="Yes.", **fields):
    asked = {"role": "user", "content": "Rain?"}
    return {"messages": [asked, {"role": "assistant", "content": reply, **fields}]}


def lines(*rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def read(path, *rows):
    if rows:
        path.write_text(lines(*rows))
    warnings = []
    return list(read_transcripts(str(path), warnings.append)), warnings


def replies(transcripts):
    return [each.messages[-1]["content"] for each in transcripts]


def test_one_conversation_is_one_transcript_in_every_api(tmp_path):
    as_text = OPENAI | {key: json.dumps(OPENAI[key]) for key in ("messages", "tools")}
    found, warnings = read(tmp_path / "t.jsonl", OPENAI, ANTHROPIC, CONVERSE, as_text)
    assert found == [found[0]] * 4
    assert not warnings
    assert found[0].replies == [2, 4]
    assert found[0].tools == OPENAI["tools"]
    assert found[0].options == {"tool_choice": "required"}
    assert found[0].messages[2]["tool_calls"][0]["function"] == CALL


@pytest.mark.parametrize("row", [OPENAI, ANTHROPIC, CONVERSE])
def test_a_transcript_may_end_in_a_call_and_weigh_its_replies(tmp_path, row):
    *start, call, result, answer = row["messages"]
    ending_in_a_call = {**row, "messages": [*start, call]}
    weighted = {**row, "messages": [*start, {**call, "weight": 0}, result, {**answer, "weight": 1}]}
    found, _ = read(tmp_path / "t.jsonl", ending_in_a_call, weighted)
    assert [each.replies for each in found] == [[2], [4]]


def test_what_is_shown_reads_back_the_same(tmp_path):
    thinking = chat(reasoning_content="Hm.") | {"id": 7, "reward": True, "reasoning_effort": "low"}
    found, _ = read(tmp_path / "t.jsonl", CONVERSE, thinking)
    assert (found[1].id, found[1].reward, found[1].options) == ("7", 1, {"reasoning_effort": "low"})
    shown = CliRunner().invoke(app, ["transcripts", "show", str(tmp_path / "t.jsonl")])
    assert shown.stdout_bytes == b"".join(map(to_line, found))
    (tmp_path / "again.jsonl").write_bytes(shown.stdout_bytes)
    assert read(tmp_path / "again.jsonl") == (found, [])


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ('{"messages": [', "not valid JSON"),
        ("3", "not an object"),
        ({"prompt": "Rain?"}, "no `messages`"),
        ({"messages": chat()["messages"][:1]}, "no assistant reply"),
        (chat(weight=0), "no assistant reply"),
        (chat(""), "replies are empty"),
        (chat(weight=0.5), "must be 0 or 1"),
        (chat() | {"reward": "good"}, "must be a number"),
        (chat() | {"tools": "[{"}, "`tools` is text that is not JSON"),
        (chat() | {"chat_template_kwargs": {"messages": 1}}, "cannot be set"),
        (chat(tool_calls=[{"function": {"name": "f", "arguments": "{"}}]), "not a JSON object"),
        ({"messages": [IMAGE, *chat()["messages"]]}, "only text"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "role"),
        ({"messages": [{"role": "user", "content": [{"image": {"format": "png"}}]}]}, "image"),
        ({"messages": [{"role": "user", "content": [{"toolResult": 3}]}]}, "must be an object"),
        (chat("\ud83d"), "cannot be sent as JSON"),
        ({"turns": 3}, "not a row of `rftkit export`"),
    ],
)
def test_a_bad_one_is_skipped_and_named(tmp_path, row, reason):
    found, [warning] = read(tmp_path / "t.jsonl", chat("a"), row, chat("b"))
    assert replies(found) == ["a", "b"]
    assert warning.startswith(f"{tmp_path / 't.jsonl'}, line 2: skipped")
    assert reason in warning


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: lines(*rows).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda rows: json.dumps(rows, indent=2).encode(),
        lambda rows: gzip.compress(lines(*rows).encode()),
        lambda rows: lines(*(row["messages"] for row in rows)).encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save):
    rows = [chat("Ja, i Malmö."), chat("Nej.")]
    (tmp_path / "saved").write_bytes(save(rows))
    assert read(tmp_path / "saved")[0] == read(tmp_path / "clean.jsonl", *rows)[0]


def test_a_file_that_is_not_utf8_is_refused(tmp_path):
    rows = [json.dumps(chat(reply), ensure_ascii=False) for reply in ("No.", "£5 refund")]
    (tmp_path / "t.jsonl").write_bytes("\n".join(rows).encode("cp1252"))
    with pytest.raises(UsageError, match=r"t\.jsonl, line 2, is not UTF-8"):
        read(tmp_path / "t.jsonl")


def test_a_reward_may_be_a_number_in_quotes(tmp_path):
    assert read(tmp_path / "t.jsonl", chat() | {"reward": "0.5"})[0][0].reward == 0.5


def test_a_folder_gives_its_files_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "one.json").write_text(json.dumps(chat("b")))
    (tmp_path / "a.jsonl").write_text(lines(chat("a")))
    (tmp_path / ".partial.jsonl").write_text(lines(chat("hidden")))
    (tmp_path / "notes.txt").write_text("Not a transcript.")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([chat("c")]), tmp_path / "c.parquet")
    found, warnings = read(tmp_path)
    assert (replies(found), warnings) == (["a", "b", "c"], [])
    assert found[1].source == f"{tmp_path / 'b' / 'one.json'}, line 1"


@moto.mock_aws
def test_s3_gives_an_object_or_a_prefix():
    s3 = boto3.client("s3", region_name="us-east-1")
    s3.create_bucket(Bucket="talks")
    for key in ("day/1.jsonl", "day/2.jsonl", "day/notes.txt", "daybook.jsonl", "bare"):
        s3.put_object(Bucket="talks", Key=key, Body=lines(chat(key)))
    assert replies(read("s3://talks/day")[0]) == ["day/1.jsonl", "day/2.jsonl"]
    assert replies(read("s3://talks/daybook.jsonl")[0]) == ["daybook.jsonl"]
    assert replies(read("s3://talks/bare")[0]) == ["bare"]
    with pytest.raises(UsageError, match="Cannot list s3://other/day"):
        read("s3://other/day")


def test_a_source_with_nothing_in_it_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="has no usable transcript"):
        read(tmp_path)
    with pytest.raises(UsageError, match=r"transcript file .* does not exist"):
        read(tmp_path / "missing.jsonl")
