"""Sends a call to the agent's own provider. In a rollout, it is sent again after a rate limit.

Each function takes the call as a function with no arguments. If the call is captured, that function
runs inside a `Sending`, where its adapter notes it.
"""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from rftkit import Capture, capture_for_model_call
from rftkit_adapters import _litellm_listener
from rftkit_adapters._sending import Sending

T = TypeVar("T")

_ENDED: Any = object()


def call(send: Callable[[], T]) -> T:
    capture = capture_for_model_call()
    return _captured(capture, send) if capture else send()


async def call_async(send: Callable[[], Awaitable[T]]) -> T:
    capture = capture_for_model_call()
    return await (_captured_async(capture, send) if capture else send())


def stream(open_stream: Callable[[], Iterator[T]]) -> Iterator[T]:
    """For a framework whose stream sends its request only when the first event is read.

    The call belongs to the handler that opened it, even if its server does the reading.
    """

    def begin() -> tuple[Iterator[T], T]:
        events = open_stream()
        return events, next(events, _ENDED)

    def patiently(capture: Capture) -> Iterator[T]:
        events, first = _captured(capture, begin)
        if first is not _ENDED:
            yield first
            yield from events

    capture = capture_for_model_call()
    return patiently(capture) if capture else open_stream()


def stream_async(open_stream: Callable[[], AsyncIterable[T]]) -> AsyncIterator[T]:
    async def begin() -> tuple[AsyncIterator[T], T]:
        events = aiter(open_stream())
        return events, await anext(events, _ENDED)

    async def patiently(capture: Capture) -> AsyncIterator[T]:
        events, first = await _captured_async(capture, begin)
        try:
            if first is not _ENDED:
                yield first
                async for event in events:
                    yield event
        finally:
            if hasattr(events, "aclose"):
                await events.aclose()

    capture = capture_for_model_call()
    return patiently(capture) if capture else aiter(open_stream())


def _captured(capture: Capture, send: Callable[[], T]) -> T:
    _litellm_listener.listen()
    while True:
        try:
            with Sending(capture):
                return send()
        except Exception as error:
            if (pause := capture.note_failure(error)) is None:
                raise
        time.sleep(pause)


async def _captured_async(capture: Capture, send: Callable[[], Awaitable[T]]) -> T:
    _litellm_listener.listen()
    while True:
        try:
            with Sending(capture):
                return await send()
        except Exception as error:
            if (pause := capture.note_failure(error)) is None:
                raise
        await asyncio.sleep(pause)
