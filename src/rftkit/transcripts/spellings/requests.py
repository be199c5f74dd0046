"""A conversation with its system prompt and tools, each of which may be in another API's form."""

from typing import Any

from rftkit.records import Json
from rftkit.transcripts.formats import FIELDS as _API_FIELDS
from rftkit.transcripts.spellings.messages import plain_messages
from rftkit.transcripts.spellings.parts import is_anthropics_thought
from rftkit.transcripts.spellings.values import decoded, first_of, object_in, without_nulls
from rftkit_adapters import _chat_parts

FIELDS = frozenset(name for api in ("chat", "messages", "converse") for name in _API_FIELDS[api])
"""Those of a request that are read."""

_NATIVE_CALLS = ("tool_use", "tool_result", "toolUse", "toolResult")
_SCHEMAS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")


def plain_request(row: Json) -> Json:
    """The row, all in the form of one API."""
    row = {**row, "messages": plain_messages(row["messages"])}
    if functions := row.pop("functions", None):
        row["tools"] = row.get("tools") or functions
    row["tools"] = decoded(row.get("tools"))
    if has_native_calls(row) or not (_has_chats_fields(row) or has_chats_tools(row)):
        return row
    system = row.pop("system", None)
    if system and system != row["messages"][0]["content"]:
        row["messages"].insert(0, {"role": "system", "content": system})
    row["messages"] = list(map(_without_blocks, row["messages"]))
    return row | chat_tools(row)


def has_native_calls(row: Json) -> bool:
    """Whether its calls are Anthropic's or Converse's blocks."""
    return bool(row.get("toolConfig")) or any(
        block.get("type") in _NATIVE_CALLS or any(block.get(name) for name in _NATIVE_CALLS)
        for message in row["messages"]
        if isinstance(message["content"], list)
        for block in message["content"]
    )


def has_chats_tools(row: Json) -> bool:
    """Whether it has tools that are not Anthropic's."""
    tools = row["tools"] if isinstance(row["tools"], list) else []
    return bool(tools) and not any("input_schema" in object_in(tool) for tool in tools)


def chat_tools(row: Json) -> Json:
    """The row's `tools` and `tool_choice` in chat's form."""
    tools = row["tools"]
    if isinstance(tools, list):
        tools = [_tool(each) for tool in tools for each in _declared(decoded(tool))]
    return {"tools": tools, "tool_choice": _choice(row.get("tool_choice"))}


def _has_chats_fields(row: Json) -> bool:
    return any(
        message["role"] in ("tool", "developer")
        or message.get("tool_calls")
        or message.get("reasoning_content")
        for message in row["messages"]
    )


def _without_blocks(message: Json) -> Json:
    """Among chat's messages, Anthropic's thoughts and Converse's texts are chat's too."""
    if not isinstance(message["content"], list):
        return message
    message = dict(message)
    blocks = []
    for block in message["content"]:
        if is_anthropics_thought(block):
            message["reasoning_content"] = message.get("reasoning_content") or block["thinking"]
        else:
            blocks.append({**block, "type": block.get("type") or next(iter(without_nulls(block)))})
    return {**message, "content": blocks}


def _declared(tool: Any) -> list[Any]:
    """One of Gemini's tools holds several functions."""
    return first_of(object_in(tool), "function_declarations", "functionDeclarations") or [tool]


def _tool(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    if tool.get("function"):
        return tool if tool.get("type") else {**tool, "type": "function"}
    spec = tool.get("toolSpec") or tool
    if spec.get("type") not in (None, "function", "custom") or not spec.get("name"):
        return tool
    schema = object_in(first_of(spec, *_SCHEMAS))
    if schema.keys() == {"json"}:
        schema = schema["json"]
    return _chat_parts.tool(spec["name"], spec.get("description"), schema, spec.get("strict"))


def _choice(choice: Any) -> Any:
    if isinstance(choice, dict) and choice.get("name"):
        return _chat_parts.function_choice(choice["name"])
    if isinstance(choice, dict) and choice.get("type") in ("auto", "any", "none", "required"):
        choice = choice["type"]
    return "required" if choice == "any" else choice
