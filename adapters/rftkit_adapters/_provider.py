"""Sends a call to the agent's own provider. In a rollout, it is sent again after a rate limit.

Each function takes the call as a function with no arguments. Outside a rollout it only calls that.
"""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from rftkit import Capture, capture_for_model_call, current_rollout

T = TypeVar("T")

_ENDED: Any = object()


def rollouts_capture() -> Capture | None:
    """Where this call is noted, if it belongs to a rollout that `production` answers."""
    return capture_for_model_call() if current_rollout() else None


def call(send: Callable[[], T]) -> T:
    if (capture := rollouts_capture()) is None:
        return send()
    while True:
        try:
            return send()
        except Exception as error:
            if (pause := capture.note_failure(error)) is None:
                raise
        time.sleep(pause)


async def call_async(send: Callable[[], Awaitable[T]]) -> T:
    if (capture := rollouts_capture()) is None:
        return await send()
    while True:
        try:
            return await send()
        except Exception as error:
            if (pause := capture.note_failure(error)) is None:
                raise
        await asyncio.sleep(pause)


def stream(open_stream: Callable[[], Iterator[T]]) -> Iterator[T]:
    """For a framework whose stream sends its request only when the first event is read."""

    def begin() -> tuple[Iterator[T], T]:
        events = open_stream()
        return events, next(events, _ENDED)

    def patiently() -> Iterator[T]:
        events, first = call(begin)
        if first is not _ENDED:
            yield first
            yield from events

    return patiently() if rollouts_capture() else open_stream()


def stream_async(open_stream: Callable[[], AsyncIterable[T]]) -> AsyncIterator[T]:
    async def begin() -> tuple[AsyncIterator[T], T]:
        events = aiter(open_stream())
        return events, await anext(events, _ENDED)

    async def patiently() -> AsyncIterator[T]:
        events, first = await call_async(begin)
        try:
            if first is not _ENDED:
                yield first
                async for event in events:
                    yield event
        finally:
            if hasattr(events, "aclose"):
                await events.aclose()

    return patiently() if rollouts_capture() else aiter(open_stream())
