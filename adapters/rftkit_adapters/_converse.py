"""Translates Bedrock's Converse API to and from Anthropic's Messages, which it mirrors.

botocore has checked a request's shape before it gets here. A test compares the fields below with
botocore's model of the service.
"""

import json
from collections.abc import Iterator
from typing import Any

from rftkit_adapters._messages_request import EVERY_TOOL, OWN_TOOLS, TEXT_ONLY
from rftkit_adapters._request_reader import Json, Refusal, RequestReader

NO_GUARDRAILS = (
    "only Bedrock can run a guardrail. Leave it out while `rftkit.current_rollout()` is set."
)
STORED_PROMPTS = "stored prompts exist only at Bedrock. Send `system` and `messages`."
_REFUSED = {
    **dict.fromkeys(
        ("image", "document", "video", "audio", "searchResult", "redactedContent"), f"{TEXT_ONLY}."
    ),
    **dict.fromkeys(("toolAddition", "toolRemoval"), EVERY_TOOL),
    "systemTool": OWN_TOOLS,
    "guardrailConfig": NO_GUARDRAILS,
    "promptVariables": STORED_PROMPTS,
}
_HARMLESS = frozenset(
    {
        *("cachePoint", "projectIdentifier", "requestMetadata", "performanceConfig", "serviceTier"),
        *("signature", "qualifiers", "citations", "type", "name", "description"),
    }
)
_SETTINGS = {
    "maxTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "stopSequences": "stop_sequences",
}


def to_messages(body: Json) -> Json:
    """The body of a Messages request. Raises `Refusal` for what the policy cannot be given."""
    request = RequestReader(body)
    request.take("additionalModelResponseFieldPaths")  # `reply` applies them.
    own = _model_fields(request.take("additionalModelRequestFields", dict) or {})
    settings, tools = request.child("inferenceConfig"), request.child("toolConfig")
    fields = {
        "system": _blocks(request, "system"),
        "messages": [
            {"role": message.take("role"), "content": _blocks(message, "content")}
            for message in request.children("messages")
        ],
        **{ours: settings.take(theirs) for theirs, ours in _SETTINGS.items()},
        "tools": [*_tools(tools), *own.pop("tools", ())],
        "tool_choice": _tool_choice(tools.child("toolChoice"), own.pop("tool_choice", {})),
        "output_config": own.pop("output_config", {}) | _output(request.child("outputConfig")),
    }
    given = {name: value for name, value in fields.items() if value not in (None, [], {})}
    return request.rest(_REFUSED, _HARMLESS) | own | given


def reply(request: Json, message: Json, milliseconds: int) -> Json:
    """Converse's reply to `request`, from the reply of Messages."""
    read, written = message["usage"]["input_tokens"], message["usage"]["output_tokens"]
    content = [_reply_block(block) for block in message["content"]]
    pointers = request.get("additionalModelResponseFieldPaths")
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": message["stop_reason"],
        **({"additionalModelResponseFields": _selected(message, pointers)} if pointers else {}),
        "usage": {
            "inputTokens": read,
            "outputTokens": written,
            "totalTokens": read + written,
            "cacheReadInputTokens": 0,
            "cacheWriteInputTokens": 0,
        },
        "metrics": {"latencyMs": milliseconds},
    }


def events(whole: Json) -> Iterator[tuple[str, Json]]:
    """The type and body of each event in the stream that adds up to a `reply`."""
    yield "messageStart", {"role": "assistant"}
    for index, block in enumerate(whole["output"]["message"]["content"]):
        place, delta = {"contentBlockIndex": index}, block
        if use := block.get("toolUse"):
            named = {"toolUseId": use["toolUseId"], "name": use["name"]}
            yield "contentBlockStart", {**place, "start": {"toolUse": named}}
            delta = {"toolUse": {"input": json.dumps(use["input"])}}
        elif thought := block.get("reasoningContent"):
            delta = {"reasoningContent": {"text": thought["reasoningText"]["text"]}}
        yield "contentBlockDelta", {**place, "delta": delta}
        yield "contentBlockStop", place
    ending = ("stopReason", "additionalModelResponseFields")
    yield "messageStop", {name: whole[name] for name in ending if name in whole}
    yield "metadata", {name: whole[name] for name in ("usage", "metrics")}


def _model_fields(given: Json) -> Json:
    """`additionalModelRequestFields`, with other models' names for things made Anthropic's."""
    own = RequestReader(given, "additionalModelRequestFields")
    own.take("inferenceConfig")  # Nova's place for `topK`, which the run owns.
    merged = {
        name: value
        for name, kind in {"tools": list, "tool_choice": dict, "output_config": dict}.items()
        if (value := own.take(name, kind))
    }
    config = own.take("reasoningConfig", dict) or own.take("reasoning_config")
    if isinstance(config, dict):
        merged["thinking"] = {"type": config.get("type", "enabled")}
        config = config.get("maxReasoningEffort")
    return own.unread | merged | ({"reasoning_effort": config} if config else {})


def _blocks(holder: RequestReader, name: str) -> list[Json]:
    """Anthropic's blocks. A cache point gives none, and one that is refused is left unread."""
    return [block for each in holder.children(name) if (block := _block(each))]


def _block(block: RequestReader) -> Json | None:
    if "toolUse" in block.unread:
        use = block.child("toolUse")
        if use.take("type") == "server_tool_use":
            raise Refusal(use.path_of("type"), OWN_TOOLS)
        call = {"id": use.take("toolUseId"), "name": use.take("name"), "input": use.take("input")}
        return {"type": "tool_use", **call}
    if "toolResult" in block.unread:
        result = block.child("toolResult")
        return {
            "type": "tool_result",
            "tool_use_id": result.take("toolUseId"),
            "content": _blocks(result, "content"),
            "is_error": result.take("status") == "error",
        }
    thought = block.child("reasoningContent").child("reasoningText").take("text")
    if thought is not None:
        return {"type": "thinking", "thinking": thought}
    text = _text(block)
    return None if text is None else {"type": "text", "text": text}


def _text(block: RequestReader) -> Any:
    if "json" in block.unread:
        return json.dumps(block.take("json"), ensure_ascii=False)
    if "guardContent" in block.unread:  # It marks what a guardrail would look at.
        return block.child("guardContent").child("text").take("text")
    if "citationsContent" in block.unread:
        parts = block.child("citationsContent").children("content")
        return "".join(part.take("text", str, required=True) for part in parts)
    return block.take("text")


def _tools(config: RequestReader) -> Iterator[Json]:
    for tool in config.children("tools"):
        if "toolSpec" in tool.unread:
            spec = tool.child("toolSpec")
            fields = {name: spec.take(name) for name in ("name", "description", "strict")}
            yield {**fields, "input_schema": spec.child("inputSchema").take("json")}


def _tool_choice(choice: RequestReader, own: Json) -> Json:
    """Anthropic's own `tool_choice` is how a Converse call turns parallel calls off."""
    kind = next(iter(choice.unread), None)
    if kind is None:
        return own
    name = choice.child(kind).take("name")
    return own | ({"type": kind, "name": name} if name else {"type": kind})


def _output(config: RequestReader) -> Json:
    fields = {"effort": effort} if (effort := config.take("effort")) else {}
    wanted = config.child("textFormat").child("structure").child("jsonSchema")
    if text := wanted.take("schema", str):
        try:
            fields["format"] = {"type": "json_schema", "schema": json.loads(text)}
        except (ValueError, RecursionError):
            raise Refusal(wanted.path_of("schema"), "it must be JSON.", "not valid") from None
    return fields


def _reply_block(block: Json) -> Json:
    if block["type"] == "tool_use":
        return {
            "toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}
        }
    if block["type"] == "thinking":
        return {"reasoningContent": {"reasoningText": {"text": block["thinking"], "signature": ""}}}
    return {"text": block["text"]}


def _selected(value: Json, pointers: list[str]) -> Json:
    """The parts of `value` at these JSON pointers. Like Bedrock, it skips one that is not there."""
    paths = [pointer.removeprefix("/").partition("/") for pointer in pointers]
    found = {}
    for name in dict.fromkeys(first for first, _, _ in paths if first in value):
        rests = [rest for first, _, rest in paths if first == name]
        is_part = all(rests) and isinstance(value[name], dict)
        found[name] = _selected(value[name], rests) if is_part else value[name]
    return found
