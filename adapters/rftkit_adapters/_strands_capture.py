"""Notes a Strands model's production calls for capture, as the policy would have been asked."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from strands.models.openai import OpenAIModel
from strands.models.openai_responses import OpenAIResponsesModel

from rftkit import Capture
from rftkit_adapters import _fields, _provider, _sending, _streams
from rftkit_adapters._overheard import Overheard
from rftkit_adapters._request_reader import Json

Opener = Callable[[Any], Any]


def captured_stream(
    capture: Capture, model: Any, open_stream: Opener, request: Callable[[], Json]
) -> Any:
    """The events of `open_stream(model)`, which are noted as they pass."""
    return _provider.stream_async(lambda: _teed(capture, model, open_stream, request, _streamed))


def captured_output(
    capture: Capture, model: Any, open_stream: Opener, request: Callable[[], Json]
) -> Any:
    """For `structured_output`, whose last event holds the object, if the reply was a valid one."""
    return _provider.stream_async(lambda: _teed(capture, model, open_stream, request, _parsed))


def _streamed(events: list[Json]) -> Json | None:
    whole = _streams.converse(events)
    message = next(iter(_as_chat([whole["output"]["message"]])), {})
    return whole | {"choices": [{"message": message, "finish_reason": whole["stopReason"]}]}


def _parsed(events: list[Json]) -> Json | None:
    if "output" not in events[-1]:
        return None
    # Bedrock's and Anthropic's models pass on the events of the stream that they read.
    usage = _streams.converse(each.get("event", {}) for each in events).get("usage")
    message = {"content": events[-1]["output"].model_dump_json()}
    return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


async def _teed(
    capture: Capture,
    model: Any,
    open_stream: Opener,
    request: Callable[[], Json],
    join: Callable[[list[Json]], Json | None],
) -> AsyncGenerator[Any, None]:
    noted = _sending.attempt(capture).note_stream("chat", request, join)
    stream = open_stream(_overheard(model))
    try:
        async for event in stream:
            noted.keep(event)
            yield event
    finally:
        noted.end()
        if hasattr(stream, "aclose"):
            await stream.aclose()


def chat_request(
    messages: Any, tool_specs: Any = None, system_prompt: str | None = None, **kwargs: Any
) -> Json:
    """From the arguments of `Model.stream`."""
    system = {"system_prompt_content": kwargs.get("system_prompt_content")}
    functions = [
        {"name": s["name"], "description": s["description"], "parameters": s["inputSchema"]["json"]}
        for s in tool_specs or ()
    ]
    choice = kwargs.get("tool_choice")
    return {
        **(_fields.chat_tool_choice(choice) if choice else {}),
        "messages": _as_chat(messages, system_prompt, **system),
        "tools": [{"type": "function", "function": each} for each in functions] or None,
    }


def _overheard(model: Any) -> Any:
    """`model` with the same state, but with a client that is overheard, if it has OpenAI's."""
    if not isinstance(model, OpenAIModel | OpenAIResponsesModel):
        return model
    base: type = type(model)
    twin: Any = object.__new__(_overheard_type(base))
    twin.__dict__ = vars(model)
    return twin


@functools.cache
def _overheard_type(base: Any) -> type:
    @asynccontextmanager
    async def get_client(self: Any) -> AsyncIterator[Any]:
        async with base._get_client(self) as client:
            sending = _sending.current()
            yield _Listener(client, sending.overheard) if sending else client

    return type(base.__name__, (base,), {"_get_client": get_client})


class _Listener:
    """Stands for OpenAI's async client, for a part of it that calls a model, or for its stream."""

    def __init__(self, part: Any, overheard: Overheard) -> None:
        self._part = part
        self._overheard = overheard

    def __getattr__(self, name: str) -> Any:
        part = getattr(self._part, name)
        if name in ("beta", "chat", "completions", "responses", "create", "parse"):
            return _Listener(part, self._overheard)
        return part

    async def __call__(self, **request: Any) -> Any:
        reply = await self._part(**request)
        self._overheard.begin()
        if request.get("stream"):
            return _Listener(reply, self._overheard)
        self._overheard.hear(reply)
        return reply

    async def __aiter__(self) -> AsyncIterator[Any]:
        async for event in self._part:
            self._overheard.hear(event)
            yield event


def _as_chat(messages: Any, *args: Any, **kwargs: Any) -> list[Json]:
    # Strands leaves these two out as well, but with a warning in production's log each time.
    left_out = {"reasoningContent", "cachePoint"}
    plain: Any = [
        {**message, "content": [b for b in message["content"] if left_out.isdisjoint(b)]}
        for message in messages
    ]
    chat = OpenAIModel.format_request_messages(plain, *args, **kwargs)
    results = [b["toolResult"] for each in plain for b in each["content"] if "toolResult" in b]
    failed = {result["toolUseId"] for result in results if result.get("status") == "error"}
    # The text of a failure need not say that it is one.
    return [
        each | {"is_error": True} if each.get("tool_call_id") in failed else each for each in chat
    ]
