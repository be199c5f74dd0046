"""Rewrites a request's tools and calls as text, where the model server cannot render them."""

from typing import Literal

from rftkit.chat import formats
from rftkit.chat.messages import calls_are_well_formed
from rftkit.records import Json

ToolMode = Literal["auto", "native", "prompt"]

_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")


def with_tools_in_prompt(request: Json) -> Json:
    choice = request.get("tool_choice", "auto")
    listed = None if choice == "none" else request.get("tools")
    messages = formats.tools_in_prompt(request["messages"], listed)
    # The server needs the schemas to force a call, though its template ignores them.
    dropped = _TOOL_FIELDS if choice in ("auto", "none") else ()
    return {**{k: v for k, v in request.items() if k not in dropped}, "messages": messages}


def without_broken_calls(messages: list[Json]) -> list[Json]:
    """Turn malformed calls and their results into text, since vLLM refuses to render them."""
    repaired: list[Json] = []
    as_text = False
    for message in messages:
        if message["role"] != "tool":
            as_text = not calls_are_well_formed(message)
        repaired.append(formats.as_text(message) if as_text else message)
    return repaired


def uses_tools(request: Json) -> bool:
    messages = request["messages"]
    return "tools" in request or any(m["role"] == "tool" or "tool_calls" in m for m in messages)
