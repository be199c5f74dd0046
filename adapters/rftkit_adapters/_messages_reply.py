"""Translates a chat completion into a reply of Anthropic's Messages API, whole or as events."""

import json
from collections.abc import Iterator
from contextlib import suppress

from rftkit_adapters._request_reader import Json


def to_message(completion: Json) -> Json:
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    blocks = _blocks(choice["message"])
    # vLLM names the stop text that ended the reply, or gives the id of a stop token.
    sequence = choice.get("stop_reason") if isinstance(choice.get("stop_reason"), str) else None
    if choice.get("finish_reason") == "length":
        reason = "max_tokens"
    elif choice.get("finish_reason") not in (None, "stop", "tool_calls"):
        reason = "refusal"
    elif any(block["type"] == "tool_use" for block in blocks):
        reason = "tool_use"
    else:
        reason = "stop_sequence" if sequence else "end_turn"
    return {
        "id": completion["id"],
        "type": "message",
        "role": "assistant",
        "model": completion.get("model", "default"),
        "content": blocks,
        "stop_reason": reason,
        "stop_sequence": sequence if reason == "stop_sequence" else None,
        "usage": {
            "input_tokens": usage.get("prompt_tokens", 0),
            "output_tokens": usage.get("completion_tokens", 0),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
        },
    }


def events(message: Json) -> Iterator[Json]:
    """The stream that adds up to `message`."""
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    begun = {"content": [], "usage": {**message["usage"], "output_tokens": 0}}
    yield {"type": "message_start", "message": {**message, **dict.fromkeys(ending), **begun}}
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty, delta = block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _blocks(message: Json) -> list[Json]:
    blocks = []
    if thought := message.get("reasoning") or message.get("reasoning_content"):
        blocks.append({"type": "thinking", "thinking": thought, "signature": ""})
    calls = [_call(call) for call in message.get("tool_calls") or ()]
    if message.get("content") or not calls:
        blocks.append({"type": "text", "text": message.get("content") or ""})
    return blocks + calls


def _call(call: Json) -> Json:
    """A `tool_use` block. A call that no agent could run is text, as the runtime makes it."""
    name, text = call["function"].get("name"), call["function"].get("arguments") or "{}"
    with suppress(ValueError, RecursionError):
        if name and isinstance(arguments := json.loads(text), dict):
            return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}
    written = (
        f'<tool_call>\n{{"name": {json.dumps(name or "")}, "arguments": {text}}}\n</tool_call>'
    )
    return {"type": "text", "text": written}
