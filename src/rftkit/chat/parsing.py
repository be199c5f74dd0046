"""Parses a reply into content, reasoning and tool calls, with transformers' response templates."""

import re
import secrets
from typing import Any, NamedTuple

from rftkit.chat import hermes
from rftkit.chat.families import HERMES, Family, Thinking
from rftkit.chat.json_schema import choices
from rftkit.chat.messages import tool_call
from rftkit.records import Json

_TEXT = {"content_args": {"strip": False}, "repeats": True, "join": ""}
_ANY_TYPE = {"type": ["object", "array", "integer", "number", "boolean", "null"]}


class Reply(NamedTuple):
    content: str | None
    reasoning: str | None
    calls: list[Json]


def parse_reply(
    tokenizer: Any, family: Family, thinking: Thinking | None, text: str, tools: list[Json] | None
) -> Reply:
    """With no `tools`, nothing is a call. A malformed call stays in the content, as text."""
    fields = dict(family.fields)
    if thinking:
        opening = rf"(?<=\A\s*){re.escape(thinking.open)}"
        fields.setdefault("reasoning", {"open_pattern": opening, "close": thinking.close})
    parsed = None
    if tools and "tool_calls" in fields:
        try:
            parsed = _parse(tokenizer, fields, text, _typed(tools) if family.arguments else None)
            calls = [_call(each, family) for each in _functions(parsed)]
        except (ValueError, KeyError, TypeError, RecursionError):
            parsed = None
    if parsed is None:
        fields.pop("tool_calls", None)
        parsed, calls = _parse(tokenizer, fields, text, None) if fields else {"content": text}, []
    content = parsed.get("answer", "") + parsed.get("content", "")
    if tools and family is HERMES:
        content, calls = hermes.parse_tool_calls(content)
    if content != text:
        content = (content or "").strip() or (None if calls else "")
    return Reply(content, parsed.get("reasoning"), calls)


def _parse(tokenizer: Any, fields: Json, text: str, tools: list[Json] | None) -> Json:
    # The anchor would find the reply in its prompt. The caller has put in all that matters of that.
    template = {"start_anchor_pattern": r"\Z", "fields": {"content": _TEXT, **fields}}
    parsed: Json = tokenizer.parse_response(text, template, prefix="", tools=tools)
    return parsed


def _functions(parsed: Json) -> list[Json]:
    """Some families write a list of calls between one pair of markers."""
    found = (call["function"] for call in parsed.get("tool_calls", ()))
    return [function for each in found for function in (each if isinstance(each, list) else [each])]


def _call(function: Json, family: Family) -> Json:
    arguments = function["arguments" if "arguments" in function else "parameters"]
    if (call := tool_call(function["name"], arguments)) is None:
        raise ValueError("The call is malformed.")
    return {**call, "id": secrets.token_hex(5)[:9]} if family.short_ids else call


def _typed(tools: list[Json]) -> list[Json]:
    """The tools with plain types for each parameter, by which its text is cast."""

    def typed(function: Json) -> Json:
        root = function.get("parameters") or {}
        properties = {
            name: {
                "anyOf": [each if "type" in each else _like(each) for each in choices(node, root)]
            }
            for name, node in (root.get("properties") or {}).items()
        }
        return {"name": function["name"], "parameters": {"properties": properties}}

    return [typed(tool["function"]) for tool in tools]


def _like(untyped: Json) -> Json:
    values = untyped.get("enum") or [untyped.get("const")]
    return {"type": "string"} if all(isinstance(each, str) for each in values) else _ANY_TYPE
