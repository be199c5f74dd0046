"""OpenAI's Chat Completions."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from rftkit.records import Json
from rftkit.runtime.apis import known_fields, to_chat
from rftkit.runtime.apis.chat_request import (
    ChatRequest,
    Content,
    Effort,
    FunctionCall,
    Positive,
)
from rftkit.runtime.bodies import convert, sse_event
from rftkit.runtime.errors import ApiError, unsupported
from rftkit_adapters import _chat_reply
from rftkit_adapters._chat_parts import assistant, drop_none, function_choice, tool_result

FIELDS = known_fields.CHAT


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _ToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _Tool(msgspec.Struct, tag="function"):
    function: _Function


class _AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedChoice(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: _AllowedTools


class _Format(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct):
    messages: list[_Message]
    model: str | None = None
    stream: bool | None = None
    chat_template_kwargs: Json | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _Tool | _AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    stop: str | list[str] | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    n: Positive | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] | None = None
    reasoning_effort: str | _Reasoning | None = None
    reasoning: _Reasoning | None = None
    thinking: Json | bool | None = None
    output_config: _Reasoning | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None


def parse(body: Json) -> ChatRequest:
    if body.get("messages") == []:
        raise ApiError("`messages` is not valid: it must hold a message.", param="messages")
    return parse_continuation(body)


def parse_continuation(body: Json) -> ChatRequest:
    """As `parse`, for a call that may add no message to an earlier conversation."""
    request = convert(body, _Body)
    options = _tool_options(request, body.get("tools") or [])
    if (wanted := request.response_format) and wanted.type != "text":
        options["response_format"] = msgspec.to_builtins(wanted)
    options |= drop_none(stop=request.stop or None)
    options |= to_chat.logprob_options(request.logprobs, request.top_logprobs)
    messages = [_message(message, index) for index, message in enumerate(request.messages)]
    if request.continue_final_message:
        options |= to_chat.prefill_options(messages, options, "continue_final_message")
    if request.add_generation_prompt == bool(request.continue_final_message):
        raise unsupported(
            "add_generation_prompt", "it must be false with `continue_final_message`, else true."
        )
    return ChatRequest(
        request.model or "default",
        bool(request.stream),
        request.chat_template_kwargs or {},
        messages,
        options,
        request.max_completion_tokens or request.max_tokens,
        _effort(request),
        stream_usage=bool(request.stream_options and request.stream_options.include_usage),
    )


def reply(request: ChatRequest, completion: Json) -> Json:
    return completion


def events(request: ChatRequest, completion: Json) -> Iterator[bytes]:
    yield from map(sse_event, _chat_reply.chunks(completion, request.stream_usage))
    yield b"data: [DONE]\n\n"


def error_event(error: ApiError) -> bytes:
    return sse_event(error.body)


def _effort(request: _Body) -> Effort:
    level = request.reasoning_effort or request.reasoning
    if level is None and request.output_config:
        return to_chat.effort(request.output_config.effort, request.thinking, level_switches=False)
    return to_chat.effort(
        level.effort if isinstance(level, _Reasoning) else level, request.thinking
    )


def _message(message: _Message, index: int) -> Json:
    content = to_chat.text_of(message.content or message.refusal, f"messages[{index}].content")
    if message.role == "tool":
        return tool_result(message.tool_call_id, content)
    if message.role == "assistant":
        calls = [
            to_chat.tool_call(call.id, call.function.name, call.function.arguments)
            for call in message.tool_calls or ()
        ]
        result = assistant(content, calls, message.reasoning_content or message.reasoning)
    else:
        result = {"role": "user" if message.role == "user" else "system", "content": content}
    return {**result, "name": message.name} if message.name else result


def _tool_options(request: _Body, tools: list[Json]) -> Json:
    """`tools` go on as they came, so that the prompt is the one that production will see."""
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, _AllowedChoice):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return to_chat.tool_options(tools, choice.allowed_tools.mode, parallel, names)
    chosen = function_choice(choice.function.name) if isinstance(choice, _Tool) else choice
    return to_chat.tool_options(tools, chosen, parallel)
