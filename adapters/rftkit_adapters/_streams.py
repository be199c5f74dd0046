"""The reply that each API's stream adds up to so far. One that did not finish has no ending."""

import json
from collections.abc import Callable, Iterable, Iterator

from rftkit_adapters._request_reader import Json

MALFORMED = "malformed_tool_use"
"""Bedrock's ending, which any reply gets here if a call's arguments are not a JSON object."""

_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")


def sse_data(text: str) -> Iterator[Json]:
    # Not `splitlines`, which also splits at characters that JSON leaves unescaped.
    for line in text.split("\n"):
        if line.startswith("data:") and (data := line.removeprefix("data:").strip()) != "[DONE]":
            yield json.loads(data)


def chat(chunks: Iterable[Json]) -> Json | None:
    chunks = list(chunks)
    parts = [part for each in chunks for part in each.get("choices") or () if not part.get("index")]
    choice = {name: value for part in parts for name, value in part.items() if value}
    deltas = [part["delta"] for part in parts if part.get("delta")]
    message = {name: "".join([delta.get(name) or "" for delta in deltas]) for name in _TEXTS}
    calls: dict[int, Json] = {}
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or ()):
        _add_call_piece(calls, piece)
    whole = {name: value for chunk in chunks for name, value in chunk.items() if value}
    return whole | {"choices": [choice | {"message": {**message, "tool_calls": [*calls.values()]}}]}


def _add_call_piece(calls: dict[int, Json], piece: Json) -> None:
    empty = {"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
    function = calls.setdefault(piece.get("index", len(calls)), empty)["function"]
    for name in function:
        function[name] += (piece.get("function") or {}).get(name) or ""


def responses(events: Iterable[Json]) -> Json | None:
    whole: Json = {"output": []}
    for event in events:
        if event.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            return event["response"]  # type: ignore[no-any-return]
        if event.get("type") == "response.created":
            whole = event["response"] | {"output": [], "status": None}
    return whole


def messages(events: Iterable[Json]) -> Json | None:
    whole: Json = {}
    usage: Json = {}
    blocks: dict[int, Json] = {}
    for event in events:
        if (kind := event.get("type")) == "message_start":
            whole |= event["message"]
            # The reply's own count is only a placeholder until the end.
            usage = {**(whole.get("usage") or {}), "output_tokens": None}
        elif kind == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif kind == "content_block_delta":
            _extend(blocks[event["index"]], event["delta"], "text", "thinking", "partial_json")
        elif kind == "message_delta":
            whole |= event["delta"]
            usage |= {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
    for block in blocks.values():
        if text := block.pop("partial_json", None):
            block["input"] = text
    uses = [block for block in blocks.values() if "input" in block]
    ending = _parse_inputs(uses, whole.get("stop_reason"))
    return whole | {"content": list(blocks.values()), "usage": usage, "stop_reason": ending}


def converse(events: Iterable[Json]) -> Json:
    """Strands' events have this form too, without the blocks' numbers."""
    whole: Json = {}
    blocks: list[Json] = [{}]
    for event in events:
        if "contentBlockStart" in event:
            use = event["contentBlockStart"].get("start", {}).get("toolUse")
            blocks.append({"toolUse": {k: use[k] for k in ("toolUseId", "name")}} if use else {})
        elif "contentBlockStop" in event:
            blocks.append({})
        elif "contentBlockDelta" in event:
            _add_converse_delta(blocks, event["contentBlockDelta"]["delta"])
        else:
            whole |= event.get("messageStop") or event.get("metadata") or {}
    uses = [block["toolUse"] for block in blocks if "toolUse" in block]
    ending = _parse_inputs(uses, whole.get("stopReason"))
    message = {"role": "assistant", "content": [block for block in blocks if block]}
    return whole | {"output": {"message": message}, "stopReason": ending}


def _add_converse_delta(blocks: list[Json], delta: Json) -> None:
    block = blocks[-1]
    if "toolUse" in delta:
        named = {key: value for key, value in delta["toolUse"].items() if key != "input"}
        _extend(block.setdefault("toolUse", named), delta["toolUse"], "input")
    elif "text" in (thought := delta.get("reasoningContent", {})):
        thinking = block.setdefault("reasoningContent", {"reasoningText": {}})
        _extend(thinking["reasoningText"], thought, "text")
    else:
        _extend(block, delta, "text")


def _extend(block: Json, delta: Json, *names: str) -> None:
    for name in names:
        if delta.get(name):
            block[name] = (block.get(name) or "") + delta[name]


def _parse_inputs(uses: list[Json], ending: str | None) -> str | None:
    """Makes each call's `input` an object. Returns the ending, which tells if one was not."""
    for use in uses:
        given = use.get("input") or {}
        use["input"] = given if isinstance(given, dict) else parsed_object(given)
        if use["input"] is None:
            use["input"] = {}
            if ending not in (None, "max_tokens"):  # which would explain it better
                ending = MALFORMED
    return ending


def parsed_object(text: str) -> Json | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


JOINERS: dict[str, Callable[[Iterable[Json]], Json | None]] = {
    "chat": chat,
    "responses": responses,
    "messages": messages,
    "converse": converse,
}
