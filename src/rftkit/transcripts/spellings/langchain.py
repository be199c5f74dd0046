"""LangChain's messages, as it serialises them and as its tracers log them."""

from typing import Any

from rftkit.records import Json
from rftkit.transcripts.spellings.values import as_text, object_in

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "system": "system",
    "tool": "tool",
    "function": "function",
    "chat": None,
}
# A provider's blocks that `tool_calls` repeats.
_CALL_BLOCKS = ("tool_use", "function_call", "tool_call", "tool_call_chunk")


def fields_of(message: Json) -> Json:
    """A message's own fields, out of the wrapper of `dumpd` or of `messages_to_dict`."""
    if "lc" in message and isinstance(message.get("kwargs"), dict):
        return {"type": message["id"][-1], **message["kwargs"]}
    if isinstance(message.get("data"), dict) and _kind_of(message) in _ROLES:
        return {"type": message["type"], **message["data"]}
    return message


def is_langchains(message: Json) -> bool:
    has_its_type = "role" not in message and _kind_of(fields_of(message)) in _ROLES
    return has_its_type or "additional_kwargs" in message


def as_chat(message: Json) -> Json:
    """The message as `ChatOpenAI` would send it."""
    fields = fields_of(message)
    more = object_in(fields.get("additional_kwargs"))
    role = fields.get("role") or _ROLES[_kind_of(fields)]
    content = fields.get("content")
    if isinstance(content, list) and role != "tool":
        content = [block for block in content if _is_content(block)]
    parsed = [*(fields.get("tool_calls") or ()), *(fields.get("invalid_tool_calls") or ())]
    return {
        "role": role,
        "content": content,
        "name": None if role == "tool" else fields.get("name"),
        "tool_calls": [_call(call) for call in parsed or more.get("tool_calls") or ()],
        "function_call": more.get("function_call"),
        "tool_call_id": fields.get("tool_call_id"),
        "status": fields.get("status"),
        "reasoning_content": more.get("reasoning_content"),
        "refusal": more.get("refusal"),
    }


def _kind_of(fields: Json) -> str:
    return str(fields.get("type")).lower().removesuffix("chunk").removesuffix("message")


def _is_content(block: Any) -> bool:
    if not isinstance(block, dict):
        return True
    return block.get("type") not in _CALL_BLOCKS and "cachePoint" not in block


def _call(call: Json) -> Json:
    function = call.get("function") or {"name": call.get("name"), "arguments": call.get("args")}
    function = {"name": function.get("name"), "arguments": as_text(function.get("arguments"))}
    return {"id": call.get("id"), "type": "function", "function": function}
