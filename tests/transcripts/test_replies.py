"""Which replies are learned, and which stay as history: alike from files and from model calls."""

import json

import pytest

from rftkit.chat.tool_results import reads_as_failure
from rftkit.transcripts import read_transcripts
from rftkit.transcripts.replies import Faults
from rftkit.transcripts.rollouts import from_calls
from tests.support.runtime import ADD

ASKED = {"role": "user", "content": "1 + 2?"}
ANSWER = {"role": "assistant", "content": "3"}


def calling(id_, name="add", arguments='{"a":1}'):
    call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def result(id_, text, **fields):
    return {"role": "tool", "tool_call_id": id_, "content": text, **fields}


def as_calls(messages):
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            choice = {"message": message, "finish_reason": "stop"}
            yield {"messages": messages[:at], "tools": [ADD]}, {"choices": [choice]}


def read(folder, row):
    (folder / "t.jsonl").write_text(json.dumps(row))
    faults = Faults()
    (found,) = read_transcripts(str(folder / "t.jsonl"), pytest.fail, faults=faults)
    return found, faults


@pytest.mark.parametrize(
    ("slip", "fault"),
    [
        ([calling("1"), result("1", "Error: b is missing")], "failed"),
        ([calling("1", name="addadd"), result("1", "?")], "not_offered"),
        ([calling("1", arguments='{"a":'), result("1", "?")], "malformed"),
        ([{"role": "assistant", "content": '<tool_call>{"name": "add"'}, ASKED], "malformed"),
        ([{"role": "assistant", "content": " "}, ASKED], "empty"),
    ],
)
def test_a_slip_stays_as_history_and_the_recovery_is_learned(tmp_path, slip, fault):
    messages = [ASKED, *slip, calling("2"), result("2", "3"), ANSWER]
    in_file, faults = read(tmp_path, {"messages": messages, "tools": [ADD]})
    assert (in_file.replies, len(in_file.messages), faults) == ([3, 5], 6, {fault: 1})

    faults = Faults()
    (recorded,) = from_calls("r", as_calls(messages), 1, faults)
    assert (recorded.messages, faults) == (in_file.messages, {fault: 1})


def test_a_failed_call_is_found_even_if_the_agent_rewrites_its_history():
    messages = [ASKED, calling("1"), result("1", "Error: no"), ANSWER]
    first, second = as_calls(messages)
    second[0]["messages"].insert(0, {"role": "system", "content": "It is now 12:01."})
    (found,) = from_calls("r", [first, second], 1)
    assert [found.messages[at]["content"] for at in found.replies] == ["3"]


@pytest.mark.parametrize("ending", [None, "length", "content_filter", "a_new_one"])
def test_only_a_reply_that_is_known_to_be_whole_is_learned(ending):
    call = {"messages": [ASKED]}, {"choices": [{"message": ANSWER, "finish_reason": ending}]}
    faults = Faults()
    assert from_calls("r", [call], 1, faults) == []
    assert faults == {"unfinished": 1}


USE = {"name": "add", "input": {}}
FLAGGED = [
    {"messages": [calling("1"), result("1", "no", status="error")], "tools": [ADD]},
    {
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", **USE}]},
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "1", "content": "no", "is_error": True}
                ],
            },
        ],
        "tools": [{"name": "add", "input_schema": {}}],
    },
    {
        "messages": [
            {"role": "assistant", "content": [{"toolUse": {"toolUseId": "1", **USE}}]},
            {
                "role": "user",
                "content": [
                    {
                        "toolResult": {
                            "toolUseId": "1",
                            "content": [{"text": "no"}],
                            "status": "error",
                        }
                    }
                ],
            },
        ],
        "toolConfig": {"tools": [{"toolSpec": {"name": "add", "inputSchema": {"json": {}}}}]},
    },
]


@pytest.mark.parametrize("row", FLAGGED)
def test_a_failure_that_is_only_flagged(tmp_path, row):
    asked, answer = (
        each | {"content": [{"text": each["content"]}]} if "toolConfig" in row else each
        for each in (ASKED, ANSWER)
    )
    found, faults = read(tmp_path, row | {"messages": [asked, *row["messages"], answer]})
    assert (found.replies, faults) == ([3], {"failed": 1})


def test_a_tool_may_be_offered_in_the_system_prompt(tmp_path):
    system = {"role": "system", "content": "You can call add(a, b)."}
    assert read(tmp_path, {"messages": [system, ASKED, calling("1")]})[0].replies == [2]


@pytest.mark.parametrize(
    "text",
    [
        "Error executing tool add: no",
        "ERROR: no such order",
        "[error] no such order",
        "Tool execution failed: no",
        "An error occurred while running the tool.",
        "sqlite3.OperationalError: locked",
        "KeyError('b')",
        "Traceback (most recent call last):",
        "1 validation error for add",
        "Unknown tool: sub",
        "Failed to cancel order 7",
        '{"error":"no"}',
        '{\n  "code": 404,\n  "error": {"message": "no"}\n}',
        "{'success': False}",
        '{"status": "error"}',
        '{"content": [{"type": "text", "text": "no {such} order"}], "isError": true}',
        '{"data": {"order": null}, "errors": [{"message": "no"}]}',
        "{'rows': [], 'success': False}",
        '{"statusCode": 500, "body": "cut sho',
        '[{"type": "text", "text": "Error: no such order"}]',
        "ErrorCode 7",
        "404 Not Found",
        "bash: line 1: lss: command not found",
        "Tool 'sub' not found",
        "Missing required argument: id",
        "Invalid order id",
    ],
)
def test_the_wordings_of_a_failure(text):
    assert reads_as_failure(text)


@pytest.mark.parametrize(
    "text",
    [
        "3",
        "Errors: 0",
        "No error was found.",
        "Terror: a history",
        '{"error": null, "total": 3}',
        '{"error": "", "errors": []}',
        '{"payment": 7, "status": "failed"}',
        '{"log": [{"at": 1, "error": "disk full"}]}',
        """{"note": "it said 'error': 'no'"}""",
        '{"ok": true, "error": "none"}',
        '{"estimate": 3, "error": 400.5}',
        "Error rate: 0.2%",
        "error.log\naccess.log",
        "ErrorBoundary.tsx",
        "404 orders were found.",
    ],
)
def test_results_that_only_speak_of_one(text):
    assert not reads_as_failure(text)
