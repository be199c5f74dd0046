"""Content as typed parts: LLaMA-Factory's, OpenTelemetry's, LangChain's and Vercel's."""

from typing import Any

from rftkit.records import Json
from rftkit.transcripts.spellings.thoughts import text_of_thought
from rftkit.transcripts.spellings.values import as_text, first_of, object_in
from rftkit_adapters._responses_request import TEXT_PARTS

NO_ID = "(no id)"
"""Stands for the id of a call whose form has none, until it is given one."""

_CALLS = ("tool_call", "tool-call")
_RESULTS = ("tool_call_response", "tool-result")
# Those that the gateway translates, or refuses by name.
_OTHER_TYPES = (
    *("tool_use", "tool_result", "thinking", "redacted_thinking", "reasoning"),
    *("image", "image_url", "input_image", "input_audio", "audio", "video", "document"),
    *("file", "input_file", "blob", "uri"),
)
_CONVERSE_BLOCKS = {
    *("text", "json", "toolUse", "toolResult", "reasoningContent", "cachePoint", "guardContent"),
    *("citationsContent", "image", "document", "video", "audio", "searchResult"),
}


def lifted(message: Json) -> list[Json]:
    """The message, with the calls and thoughts among its parts in fields of their own.

    Parts that are tools' results become messages before it.
    """
    content = message.get("content")
    if isinstance(content, dict) and content.get("type") == "text":
        content = [content]
    if not isinstance(content, list) or not _are_parts(content, message.get("role")):
        return [{**message, "content": None if content is None else as_text(content)}]
    results: list[Json] = []
    thoughts: list[Json] = []
    own: Json = {**message, "content": []}
    for part in content:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = part.get("type")
        if kind in _RESULTS:
            results.append(_result(part))
        elif kind in _CALLS:
            own["tool_calls"] = [*(own.get("tool_calls") or ()), _call(part)]
        elif _is_thought(part):
            thoughts.append(part)
        elif kind == "text" and part.get("text") is None:
            own["content"].append({"type": "text", "text": _payload(part)})
        else:
            own["content"].append(part)
    if thoughts:
        own["reasoning_content"] = own.get("reasoning_content") or text_of_thought(thoughts)
    if results and (own["role"] == "tool" or not own["content"]):
        return results
    return [*results, own]


def is_anthropics_thought(part: Json) -> bool:
    return part.get("type") == "thinking" and isinstance(part.get("thinking"), str)


def _is_thought(part: Json) -> bool:
    """Whether it is one that the gateway does not translate. Gemini's is a text with a flag."""
    is_named = part.get("type") in ("reasoning", "reasoning_content", "thinking")
    return (is_named or part.get("thought") is True) and not is_anthropics_thought(part)


def _are_parts(content: list[Any], role: Any) -> bool:
    """Logs often decode a text that was JSON, such as a tool's list of results."""
    if role == "assistant" and len(content) > 1 and all(isinstance(each, str) for each in content):
        return False
    if role != "tool":
        return all(isinstance(part, str) or _is_block(part, typed=True) for part in content)
    return bool(content) and all(_is_block(part, typed=False) for part in content)


def _is_block(part: Any, typed: bool) -> bool:
    """If `typed`, a part of any type is one, so that what is not text is refused by name."""
    if not isinstance(part, dict):
        return False
    if kind := part.get("type"):
        return typed or kind in (*TEXT_PARTS, *_CALLS, *_RESULTS, *_OTHER_TYPES)
    names = {name for name, value in part.items() if value is not None}
    return bool(names & _CONVERSE_BLOCKS) if typed else names == {"text"}


def _payload(part: Json) -> str:
    if not {"value", "content"} & part.keys():
        raise ValueError("a part of type `text` has no `text`, `value` or `content`")
    return as_text(first_of(part, "value", "content"))


def _call(part: Json) -> Json:
    call = object_in(part["value"]) if "value" in part else part
    function = {
        "name": first_of(call, "name", "toolName"),
        "arguments": first_of(call, "arguments", "args", "input", "parameters"),
    }
    return {"id": as_text(first_of(call, "id", "toolCallId")) or NO_ID, "function": function}


def _result(part: Json) -> Json:
    result = first_of(part, "response", "result", "output")
    has_failed = bool(part.get("isError") or part.get("is_error"))
    if part["type"] == "tool-result" and isinstance(result, dict) and "value" in result:
        has_failed = str(result.get("type")).startswith("error")
        result = result["value"]
    id_ = as_text(first_of(part, "id", "toolCallId"))
    [message] = lifted({"role": "tool", "content": result})
    return {**message, "tool_call_id": id_, "is_error": has_failed}
