"""Anthropic's Messages."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from rftkit.records import Json
from rftkit.runtime.apis import known_fields, to_chat
from rftkit.runtime.apis.chat_request import ChatRequest, CommonFields, Content, Positive
from rftkit.runtime.bodies import convert, sse_event
from rftkit.runtime.errors import ApiError, unsupported

FIELDS = known_fields.MESSAGES

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Coding agents send it to Anthropic. It differs in each request, so no prompt would extend another.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*|\nx-anthropic-billing-header:.*")


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: Content = None


class _Tool(msgspec.Struct):
    name: str
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(msgspec.Struct):
    format: _Format | None = None
    effort: str | None = None


class _Body(CommonFields):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    system: Content = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    stop_sequences: list[str] | None = None
    max_tokens: Positive | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    thinking: Json | None = None


class _ToolUse(msgspec.Struct):
    id: str
    name: str | None = None
    input: object = None


class _ToolResult(msgspec.Struct):
    tool_use_id: str
    content: Content = None
    is_error: bool | None = None
    status: str | None = None


class _Thinking(msgspec.Struct):
    thinking: str


def parse(body: Json) -> ChatRequest:
    request = convert(body, _Body)
    system = _BILLING_HEADER.sub("", to_chat.text_of(request.system, "system"))
    messages = [{"role": "system", "content": system}] if system else []
    for index, message in enumerate(request.messages):
        messages += _messages(message, f"messages[{index}].content")
    options, output = _tool_options(request), request.output_config or _OutputConfig()
    if wanted := output.format or request.output_format:
        schema = {"name": "output", "schema": wanted.schema}
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    options |= to_chat.drop_none(stop=request.stop_sequences or None)
    if len(messages) > 1 and messages[-1] == to_chat.assistant("", []):
        messages.pop()  # An empty prefill is none.
    elif messages[-1]["role"] == "assistant":
        last = f"messages[{len(request.messages) - 1}]"
        options |= to_chat.prefill_options(messages, options, last)
    effort = to_chat.effort(output.effort, request.thinking, level_switches=False)
    return request.chat_request(messages, options, request.max_tokens, effort)


def reply(request: ChatRequest, completion: Json) -> Json:
    [choice], usage = completion["choices"], completion["usage"]
    message = choice["message"]
    blocks: list[Json] = []
    if "reasoning" in message:
        blocks.append({"type": "thinking", "thinking": message["reasoning"], "signature": ""})
    if message["content"] is not None:
        blocks.append({"type": "text", "text": message["content"]})
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
    sequence = choice.get("stop_reason") if choice["finish_reason"] == "stop" else None
    return {
        "id": completion["id"],
        "type": "message",
        "role": "assistant",
        "model": completion["model"],
        "content": blocks,
        "stop_reason": "stop_sequence"
        if sequence
        else _STOP_REASONS.get(choice["finish_reason"], "refusal"),
        "stop_sequence": sequence,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
        },
    }


def events(request: ChatRequest, completion: Json) -> Iterator[bytes]:
    whole = reply(request, completion)
    ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
    usage = {**whole["usage"], "output_tokens": 0}
    opening = {**whole, **dict.fromkeys(ending), "content": [], "usage": usage}
    yield _event("message_start", message=opening)
    for index, block in enumerate(whole["content"]):
        empty, delta = _streamed(block)
        yield _event("content_block_start", index=index, content_block={**block, **empty})
        yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta=ending, usage=whole["usage"])
    yield _event("message_stop")


def error_event(error: ApiError) -> bytes:
    return sse_event(error.body, "error")


def _event(kind: str, **fields: object) -> bytes:
    return sse_event({"type": kind, **fields}, kind)


def _streamed(block: Json) -> tuple[Json, Json]:
    """What a block lacks when it starts, and the delta that supplies it."""
    kind = block["type"]
    if kind == "tool_use":
        arguments = json.dumps(block["input"])
        return {"input": {}}, {"type": "input_json_delta", "partial_json": arguments}
    return {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}


def _messages(message: _Message, where: str) -> list[Json]:
    blocks = message.content if isinstance(message.content, list) else []
    texts = [message.content] if isinstance(message.content, str) else []
    calls, results, thoughts = [], [], []
    is_reply = message.role == "assistant"
    for index, block in enumerate(blocks):
        kind, at = block.get("type"), f"{where}[{index}]"
        if kind == "tool_result" and not is_reply:
            results.append(_tool_result(convert(block, _ToolResult, at), at))
        elif kind == "tool_use" and is_reply:
            use = convert(block, _ToolUse, at)
            calls.append(to_chat.tool_call(use.id, use.name, use.input))
        elif kind == "thinking" and is_reply:
            thoughts.append(convert(block, _Thinking, at).thinking)
        else:
            texts.append(to_chat.part_text(block, at))
    if is_reply:
        return [to_chat.assistant("\n".join(texts), calls, "\n".join(thoughts))]
    if results and not texts:
        return results
    return [*results, {"role": message.role, "content": "\n".join(texts)}]


def _tool_result(result: _ToolResult, where: str) -> Json:
    """Chat has no flag for a tool that failed, so the text must say so."""
    if result.status == "running":
        raise unsupported(f"{where}.status", "send a result once its tool has finished.")
    text = to_chat.text_of(result.content, f"{where}.content")
    if (result.is_error or result.status == "failed") and not text.startswith("Error"):
        text = f"Error: {text}"
    return to_chat.tool_result(result.tool_use_id, text)


def _tool_options(request: _Body) -> Json:
    tools = [
        to_chat.tool(t.name, t.description, t.input_schema, t.strict, Examples=t.input_examples)
        for t in request.tools or ()
    ]
    choice = request.tool_choice
    if choice is None:
        return to_chat.tool_options(tools, None, None)
    mode = "required" if choice.type == "any" else choice.type
    chosen = to_chat.function_choice(choice.name) if mode == "tool" else mode
    parallel = False if choice.disable_parallel_tool_use else None
    return to_chat.tool_options(tools, chosen, parallel)
