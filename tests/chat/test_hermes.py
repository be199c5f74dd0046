import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rftkit.chat.formats import has_malformed_call
from rftkit.chat.hermes import parse_tool_calls, tools_in_prompt

ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL_TEXT = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
MALFORMED = [
    '<tool_call>\n{"name": "add", "arguments": {"a": "cut',
    '<tool_call>\n{"arguments": {"a": 1}}\n</tool_call>',
    '<tool_call>\n{"name": "add", "arguments": [1, 2]}\n</tool_call>',
    '<tool_call>\n{"name": "add"}\n</tool_call>',
    '<tool_call>\n{"name": "add", "arguments": {"a": NaN}}\n</tool_call>',
    '<tool_call>\n{"name": "add", "arguments": {"a": "\\ud83d"}}\n</tool_call>',
    '<tool_call>\n{"name": "add", "arguments": {}} and more\n</tool_call>',
    "<tool_call>" + "[" * 100_000,
]


def calling(arguments, name="add"):
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_the_wording_that_adapters_are_trained_on():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert tools_in_prompt(messages, [ADD])[0]["content"] == (
        "Be brief.\n\nYou can call these tools:\n<tools>\n"
        '{"name": "add", "parameters": {"type": "object"}}\n</tools>\nTo call one, reply:\n'
        '<tool_call>\n{"name": <tool name>, "arguments": <JSON object>}\n</tool_call>'
    )


def test_a_system_message_is_added_when_there_is_none():
    written = tools_in_prompt([{"role": "user", "content": "Hi"}], [ADD])
    assert [message["role"] for message in written] == ["system", "user"]


def test_history_becomes_alternating_text_and_the_input_is_untouched():
    messages = [
        calling('{"a":1}'),
        {"role": "tool", "tool_call_id": "c", "content": "1"},
        {"role": "tool", "tool_call_id": "d", "content": [{"type": "text", "text": "2"}]},
        {"role": "user", "content": "Go on"},
    ]
    before = copy.deepcopy(messages)
    results = "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>"
    assert tools_in_prompt(messages, None) == [
        {"role": "assistant", "content": CALL_TEXT},
        {"role": "user", "content": f"{results}\nGo on"},
    ]
    assert messages == before


def test_calls_are_parsed_out_of_the_text_around_them():
    content, calls = parse_tool_calls(f"Let me add.\n{CALL_TEXT}\n{CALL_TEXT}")
    assert content == "Let me add."
    assert [call["function"] for call in calls] == [{"name": "add", "arguments": '{"a": 1}'}] * 2
    assert calls[0]["id"] != calls[1]["id"]


def test_a_whole_call_needs_no_closing_tag_at_the_end():
    content, calls = parse_tool_calls(CALL_TEXT.removesuffix("</tool_call>"))
    assert (content, len(calls)) == (None, 1)


@pytest.mark.parametrize("text", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_call_stays_text(text):
    assert parse_tool_calls(text) == (text, [])
    assert has_malformed_call({"role": "assistant", "content": text})
    content, calls = parse_tool_calls(f"{CALL_TEXT}\n{text}")
    assert (content, len(calls)) == (text, 1)


@pytest.mark.parametrize("message", [calling('{"a": "cut'), calling("[1]"), calling("{}", None)])
def test_a_malformed_structured_call_is_noticed_and_written_back_as_it_came(message):
    assert has_malformed_call(message)
    [written] = tools_in_prompt([message], None)
    assert message["tool_calls"][0]["function"]["arguments"] in written["content"]
    assert has_malformed_call(written)


@pytest.mark.parametrize("message", [calling("{}"), calling(""), {"content": "Hi"}, {}])
def test_ordinary_messages_are_not_malformed(message):
    assert not has_malformed_call(message)


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(st.text(), st.text() | st.sampled_from([CALL_TEXT, "</tool_call>"])))
def test_a_written_call_parses_back(arguments):
    [written] = tools_in_prompt([calling(json.dumps(arguments))], None)
    content, [call] = parse_tool_calls(written["content"])
    assert content is None
    assert json.loads(call["function"]["arguments"]) == arguments
