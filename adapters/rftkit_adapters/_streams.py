"""The reply that each API's stream adds up to so far. One that did not finish has no ending."""

import json
from collections.abc import Callable, Iterable, Iterator

from rftkit_adapters._request_reader import Json

MALFORMED = "malformed_tool_use"
"""Bedrock's ending, which any reply gets here if a call's arguments are not a JSON object."""

ENDING_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
"""Where OpenAI and Cohere, Anthropic, Bedrock and Ollama say why a reply ended."""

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
    message = {name: "".join([_text(delta.get(name)) for delta in deltas]) for name in _TEXTS}
    calls: list[Json] = []
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls") or ()):
        _add_call_piece(calls, piece)
    tool_calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": call["arguments"]},
        }
        for call in calls
    ]
    whole = {name: value for chunk in chunks for name, value in chunk.items() if value}
    return whole | {"choices": [choice | {"message": {**message, "tool_calls": tool_calls}}]}


def _text(given: str | list[Json] | None) -> str:
    if isinstance(given, list):  # Mistral's models that think send blocks.
        return "".join(block.get("text") or "" for block in given)
    return given or ""


def _add_call_piece(calls: list[Json], piece: Json) -> None:
    """OpenAI numbers its calls, and names each once. Other servers differ in both."""
    function = piece.get("function") or {}
    name = function.get("name") or ""
    arguments = function.get("arguments") or ""
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call = _continued(calls, piece, name, arguments)
    if call is None:
        call = {"index": piece.get("index"), "id": None, "name": "", "arguments": ""}
        calls.append(call)
    call["id"] = call["id"] or piece.get("id")
    call["name"] = name if name.startswith(call["name"]) else call["name"] + name
    # Some servers send the whole call once more at its end.
    if not (arguments == call["arguments"] and parsed_object(arguments) is not None):
        call["arguments"] += arguments


def _continued(calls: list[Json], piece: Json, name: str, arguments: str) -> Json | None:
    """The call that this piece belongs to, or None if it begins one."""
    index, id_ = piece.get("index"), piece.get("id")
    numbered = [call for call in calls if index is None or call["index"] == index]
    if not numbered:
        return None
    same = [call for call in numbered if id_ and call["id"] == id_]
    call = (same or numbered)[-1]
    if same and name in ("", call["name"]) and arguments == call["arguments"]:
        return call
    if not (name and call["name"]):
        return call
    is_complete = parsed_object(call["arguments"]) is not None
    if id_ and call["id"] and id_ != call["id"]:
        # A new id is a new call, unless the server makes one up for each piece.
        is_more = name == call["name"] and arguments and not is_complete
        return call if is_more and (call["arguments"] or index is not None) else None
    return None if is_complete and (arguments.strip() or name != call["name"]) else call


def responses(events: Iterable[Json]) -> Json | None:
    whole: Json = {}
    items = []
    for event in events:
        kind = event.get("type")
        if kind == "response.created":
            whole = event["response"] | {"status": None}
        elif kind == "response.output_item.done":
            items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            whole = event["response"]
    # Not every server repeats the items at the end.
    return whole | {"output": whole.get("output") or items}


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
    blocks: dict[int, Json] = {}
    counted = 0
    for event in events:
        if start := event.get("contentBlockStart"):
            counted += 1
            if use := start.get("start", {}).get("toolUse"):
                named = {key: use.get(key) for key in ("toolUseId", "name")}
                blocks[start.get("contentBlockIndex", counted)] = {"toolUse": named}
        elif "contentBlockStop" in event:
            counted += 1
        elif more := event.get("contentBlockDelta"):
            block = blocks.setdefault(more.get("contentBlockIndex", counted), {})
            _add_converse_delta(block, more["delta"])
        else:
            whole |= event.get("messageStop") or event.get("metadata") or {}
    uses = [block["toolUse"] for block in blocks.values() if "toolUse" in block]
    ending = _parse_inputs(uses, whole.get("stopReason"))
    message = {"role": "assistant", "content": [block for block in blocks.values() if block]}
    return whole | {"output": {"message": message}, "stopReason": ending}


def _add_converse_delta(block: Json, delta: Json) -> None:
    if "toolUse" in delta:
        use = block.setdefault("toolUse", {})
        for key in ("toolUseId", "name"):
            use[key] = use.get(key) or delta["toolUse"].get(key)
        _extend(use, delta["toolUse"], "input")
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
