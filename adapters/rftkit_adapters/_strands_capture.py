"""Notes a Strands model's production calls for capture, as the policy would have been asked."""

from collections.abc import AsyncGenerator, Callable
from typing import Any

from strands.models.openai import OpenAIModel

from rftkit import Capture
from rftkit_adapters import _streams
from rftkit_adapters._request_reader import Json


def captured_stream(capture: Capture, stream: Any, request: Callable[[], Json]) -> Any:
    def reply(events: list[Json]) -> Json | None:
        if (whole := _streams.converse(events)) is None:
            return None
        message = next(iter(_as_chat([whole["output"]["message"]])), {})
        return {"choices": [{"message": message, "finish_reason": whole.get("stopReason")}]}

    return _teed(capture, stream, request, reply)


def captured_output(capture: Capture, stream: Any, request: Callable[[], Json]) -> Any:
    """For `structured_output`, whose last event holds the object."""

    def reply(events: list[Json]) -> Json | None:
        if not events or "output" not in events[-1]:
            return None
        return {"choices": [{"message": {"content": events[-1]["output"].model_dump_json()}}]}

    return _teed(capture, stream, request, reply)


def chat_request(
    messages: Any, tool_specs: Any = None, system_prompt: str | None = None, **kwargs: Any
) -> Json:
    """From the arguments of `Model.stream`."""
    system = {"system_prompt_content": kwargs.get("system_prompt_content")}
    functions = [
        {"name": s["name"], "description": s["description"], "parameters": s["inputSchema"]["json"]}
        for s in tool_specs or ()
    ]
    return {
        "messages": _as_chat(messages, system_prompt, **system),
        "tools": [{"type": "function", "function": each} for each in functions] or None,
    }


async def _teed(
    capture: Capture,
    stream: Any,
    request: Callable[[], Json],
    reply: Callable[[list[Json]], Json | None],
) -> AsyncGenerator[Any, None]:
    events: list[Json] = []
    capture.add("chat", request, lambda: reply(list(events)))
    try:
        async for event in stream:
            events.append(event)
            yield event
    finally:
        if hasattr(stream, "aclose"):
            await stream.aclose()


def _as_chat(messages: Any, *args: Any, **kwargs: Any) -> list[Json]:
    # Strands leaves these two out as well, but with a warning in production's log each time.
    left_out = {"reasoningContent", "cachePoint"}
    plain: Any = [
        {**message, "content": [b for b in message["content"] if left_out.isdisjoint(b)]}
        for message in messages
    ]
    return OpenAIModel.format_request_messages(plain, *args, **kwargs)
