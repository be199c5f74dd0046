"""Messages in any tool's spelling, as those of an API that the gateway translates."""

from collections.abc import Iterator
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.formats import as_chat
from rftkit.transcripts.spellings import langchain, marks, parts, thoughts
from rftkit.transcripts.spellings.values import as_text, decoded, first_of, with_names_folded

FIELDS = frozenset(
    {
        *("role", "content", "parts", "name", "refusal", "tool_calls", "function_call"),
        *("tool_call_id", "is_error", "status", "channel", *thoughts.FIELDS, *marks.MESSAGE_FIELDS),
    }
)
"""Those of a message that are read."""

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "ai", "bot", "model", "chatbot"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}
_CALLING_ROLES = ("function_call", "tool_call")
_RESPONSES_ITEMS = ("_call", "_call_output", "reasoning")


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    has_role = any(name.strip().lower() == "role" for name in value)
    return has_role or is_responses_item(value) or langchain.is_langchains(value)


def are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def awaits_reply(messages: list[Json]) -> bool:
    return messages[-1].get("role") in ("user", "tool", "function", "system")


def is_responses_item(message: Json) -> bool:
    """Whether it is a call, a result or a thought that stands by itself, as in Responses."""
    return not message.get("role") and str(message.get("type")).endswith(_RESPONSES_ITEMS)


def with_output_as_text(item: Json) -> Json:
    """An item of Responses. A log may have decoded a tool's result that was JSON."""
    if item.get("type") != "function_call_output":
        return item
    [result] = parts.lifted({"role": "tool", "content": item.get("output")})
    return {**item, "output": result["content"]}


def plain_messages(given: list[Json]) -> list[Json]:
    """Anthropic's and Converse's blocks stay as they are. All else becomes chat's."""
    messages = [each for message in given for each in _plain(message)]
    _pair_calls_with_results(messages)
    return messages


def mended(conversation: list[Json]) -> list[Json]:
    """A translated conversation with its thoughts apart, and each split reply as one message."""
    messages: list[Json] = []
    for message in conversation:
        if message["role"] == "assistant":
            message = thoughts.with_markers_read(message)
        if messages and _is_rest_of(messages[-1], message):
            messages[-1] = joined(messages[-1], message)
        else:
            messages.append(message)
    return messages


def joined(start: Json, rest: Json) -> Json:
    """One reply, from two translated messages."""
    reply = rest | start
    for name in ("content", "reasoning", "reasoning_content"):
        if start.get(name) is not None and rest.get(name):
            reply[name] = "\n\n".join(filter(None, [start[name], rest[name]]))
    if calls := [*start.get("tool_calls", ()), *rest.get("tool_calls", ())]:
        reply["tool_calls"] = calls
    return reply


def _is_rest_of(start: Json, rest: Json) -> bool:
    """Two texts may be two replies. But no turn ends with nothing said, or just before a call."""
    if not (start["role"] == rest["role"] == "assistant" and start.get("name") == rest.get("name")):
        return False
    if "tool_calls" in start or not start["content"]:
        return True
    is_after_history = start.get("weight", 1) < rest.get("weight", 1)
    return "tool_calls" in rest and not is_after_history


def _plain(given: Json) -> Iterator[Json]:
    message = with_names_folded(given, FIELDS)
    if is_responses_item(message):
        message = as_chat({"input": [with_output_as_text(message)]}, "responses")[0][0]
    elif langchain.is_langchains(message):
        message = langchain.as_chat(message)
    role = str(message.get("role")).strip().lower()
    message = {**message, "role": _ROLES.get(role, role)}
    if role in _CALLING_ROLES:
        if isinstance(message.get("content"), str):
            message = thoughts.with_markers_read(message)
        message |= {"role": "assistant", "content": None, "tool_calls": message.get("content")}
    if message.get("content") is None:
        message["content"] = message.pop("parts", None)
    if message["role"] != "assistant":
        yield from parts.lifted(message)
        return
    message["tool_calls"] = _calls(message)
    message.pop("function_call", None)
    message["weight"] = int(marks.is_learned(with_names_folded(given, FIELDS) | message))
    yield from parts.lifted(thoughts.with_field_read(message))


def _calls(reply: Json) -> list[Json]:
    given = decoded(reply.get("tool_calls") or reply.get("function_call") or [])
    calls = []
    for call in given if isinstance(given, list) else [given]:
        call = decoded(call)
        if not isinstance(call, dict):
            raise ValueError("a tool call is not a JSON object")
        if not (call.get("function") or call.get("custom")):
            arguments = first_of(call, "arguments", "args", "parameters")
            function = {"name": call.get("name") or "", "arguments": arguments}
            call = {"id": as_text(call.get("id")) or parts.NO_ID, "function": function}
        calls.append(call)
    return calls


def _pair_calls_with_results(messages: list[Json]) -> None:
    """Gives ids to the calls of forms that have none, and to their results in order."""
    unanswered: list[str] = []
    count = 0
    for message in messages:
        for at, call in enumerate(message.get("tool_calls") or ()):
            if call.get("id") == parts.NO_ID:
                count += 1
                message["tool_calls"][at] = {**call, "id": f"call_{count}"}
                unanswered.append(f"call_{count}")
        if message["role"] == "tool" and unanswered and not message.get("tool_call_id"):
            message["tool_call_id"] = unanswered.pop(0)
        elif message["role"] == "user":
            unanswered.clear()
