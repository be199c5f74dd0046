"""The ways of writing a reply's thought, which all become `reasoning_content`."""

import re
from typing import Any

from rftkit.chat.families import THINKING
from rftkit.records import Json

FIELDS = (
    *("reasoning_content", "reasoning", "thinking", "thought"),
    *("thinking_blocks", "reasoning_details"),
)

_TEXTS = ("text", "thinking", "reasoning", "reasoning_content", "content", "value", "summary")
_FINAL_CHANNEL = "<|channel|>final<|message|>"
# Some chat templates write the opening marker themselves, so that a reply has only the other.
_INLINE = [
    re.compile(rf"\s*{opening}(.*?){close}\s*|((?:(?!{opening}).)*?\n){close}\s*", re.DOTALL)
    for opening, close in ((re.escape(each.open), re.escape(each.close)) for each in THINKING)
]


def text_of_thought(value: Any) -> str:
    """The text of a thought, which may be in blocks. One that is encrypted has none."""
    if isinstance(value, list):
        return "\n".join(filter(None, map(text_of_thought, value)))
    if isinstance(value, dict):
        return next(filter(None, (text_of_thought(value.get(name)) for name in _TEXTS)), "")
    return value if isinstance(value, str) else ""


def with_field_read(reply: Json) -> Json:
    """The reply, with its thought as `reasoning_content` whichever field held it."""
    if reply.get("channel") == "analysis" and not reply.get("tool_calls"):
        return {**reply, "content": None, "reasoning_content": text_of_thought(reply["content"])}
    thought = next(filter(None, (text_of_thought(reply.get(name)) for name in FIELDS)), None)
    rest = {name: value for name, value in reply.items() if name not in FIELDS}
    return {**rest, "reasoning_content": thought} if thought else rest


def with_markers_read(reply: Json) -> Json:
    """A translated reply, with a thought that begins its text moved to where the others are."""
    text = reply["content"] or ""
    if not any(each.close in text for each in THINKING):
        return reply
    found = next(filter(None, (pattern.match(text) for pattern in _INLINE)), None)
    if found is None:
        return reply
    reply = {**reply, "content": text[found.end() :].removeprefix(_FINAL_CHANNEL)}
    if thought := reply.get("reasoning") or (found[1] or found[2] or "").strip():
        reply["reasoning"] = reply["reasoning_content"] = thought
    return reply
