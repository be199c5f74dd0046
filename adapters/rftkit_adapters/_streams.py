"""The whole reply that each API's stream adds up to, or None if the stream did not finish."""

import json
from collections.abc import Callable, Iterable, Iterator

from rftkit_adapters._request_reader import Json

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
    if "finish_reason" not in choice:
        return None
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
    endings = ("response.completed", "response.incomplete")
    return next((event["response"] for event in events if event.get("type") in endings), None)


def messages(events: Iterable[Json]) -> Json | None:
    whole: Json = {}
    blocks: dict[int, Json] = {}
    for event in events:
        if (kind := event.get("type")) == "message_start":
            whole |= event["message"]
        elif kind == "content_block_start":
            blocks[event["index"]] = dict(event["content_block"])
        elif kind == "content_block_delta":
            _extend(blocks[event["index"]], event["delta"], "text", "thinking", "partial_json")
        elif kind == "message_delta":
            whole |= event["delta"]
        if kind == "message_stop" or whole.get("stop_reason"):
            for block in blocks.values():
                if text := block.pop("partial_json", None):
                    block["input"] = _arguments(text)
            return whole | {"content": list(blocks.values())}
    return None


def converse(events: Iterable[Json]) -> Json | None:
    """Strands' events have this form too, without the blocks' numbers."""
    blocks: list[Json] = [{}]
    for event in events:
        if "contentBlockStart" in event:
            use = event["contentBlockStart"].get("start", {}).get("toolUse")
            blocks.append({"toolUse": {k: use[k] for k in ("toolUseId", "name")}} if use else {})
        elif "contentBlockStop" in event:
            blocks.append({})
        elif "contentBlockDelta" in event:
            _add_converse_delta(blocks, event["contentBlockDelta"]["delta"])
        elif "messageStop" in event:
            for use in (block["toolUse"] for block in blocks if "toolUse" in block):
                use["input"] = _arguments(use.get("input") or "{}")
            message = {"role": "assistant", "content": [block for block in blocks if block]}
            return {"output": {"message": message}, **event["messageStop"]}
    return None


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


def _arguments(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:  # The reply was cut off, as its stop reason says.
        return {}


JOINERS: dict[str, Callable[[Iterable[Json]], Json | None]] = {
    "chat": chat,
    "responses": responses,
    "messages": messages,
    "converse": converse,
}
