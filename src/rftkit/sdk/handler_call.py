"""Runs a handler's code inside a context, to its one ending, whatever kind of function it is."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any

from rftkit.sdk import results
from rftkit.sdk.context import RolloutContext


class HandlerCall(ABC):
    """One call of a handler. It ends when a stream or coroutine that the handler returned does."""

    def __init__(self, context: RolloutContext) -> None:
        self._context = context

    def call(self, handler: Callable[[], Any]) -> Any:
        try:
            with self._context:
                result = handler()
        except BaseException as error:
            if skipped := self._skipped(error):
                return skipped
            self._raised(error)
            raise
        if (unfinished := self._follow(result)) is not None:
            return unfinished
        self._returned(result)
        return result

    async def call_async(self, handler: Callable[[], Awaitable[Any]]) -> Any:
        try:
            with self._context:
                result = await handler()
        except GeneratorExit as error:
            # The coroutine is being destroyed with its loop, and may not await again.
            self._raised(error)
            raise
        except BaseException as error:
            if skipped := self._skipped(error):
                return skipped
            await self._end_async(self._raised, error)
            raise
        if (unfinished := self._follow(result)) is not None:
            return await unfinished if inspect.iscoroutine(unfinished) else unfinished
        await self._end_async(self._returned, result)
        return result

    def _follow(self, result: Any) -> Any:
        """Binds a returned stream or coroutine to this call. None if the result is final."""
        if inspect.isgenerator(result):
            return self._stream(result)
        if inspect.isasyncgen(result):
            return self._stream_async(result)
        if inspect.iscoroutine(result):
            return self.call_async(lambda: result)
        if inspect.isasyncgen(getattr(result, "body_iterator", None)):  # Starlette's response
            result.body_iterator = self._stream_async(result.body_iterator)
            return result
        return None

    def _stream(self, events: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        result = event = sent = None
        try:
            while True:
                with self._context:
                    event = events.send(sent)
                result = event if results.is_result(event) else result
                sent = yield event
        except StopIteration as stop:
            self._returned(result if stop.value is None else stop.value)
            return stop.value
        except BaseException as error:
            if skipped := self._skipped(error):
                yield skipped
                return None
            try:
                with self._context:
                    events.close()
            finally:
                self._interrupted(error, event)
            raise

    async def _stream_async(self, events: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        result = event = sent = None
        try:
            while True:
                with self._context:
                    event = await events.asend(sent)
                result = event if results.is_result(event) else result
                sent = yield event
        except StopAsyncIteration:
            await self._end_async(self._returned, result)
        except BaseException as error:
            if skipped := self._skipped(error):
                yield skipped
                return
            try:
                with self._context:
                    await events.aclose()
            finally:
                await self._end_async(self._interrupted, error, event)
            raise

    @abstractmethod
    def _returned(self, result: object) -> None: ...

    @abstractmethod
    def _raised(self, error: BaseException) -> None: ...

    def _interrupted(self, error: BaseException, last_event: object) -> None:
        # A reader that hangs up once it has seen the reward has not cancelled anything.
        if isinstance(error, GeneratorExit) and results.is_result(last_event):
            self._returned(last_event)
        else:
            self._raised(error)

    def _skipped(self, error: BaseException) -> dict[str, str] | None:
        """The result to return in place of `error`, if any."""
        return None

    async def _end_async(self, ending: Callable[..., None], *args: Any) -> None:
        """How a coroutine calls one of the endings above."""
        ending(*args)
