"""Calls a handler of any kind, away from the caller's own thread and event loop."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
import uuid
from collections.abc import Callable, Generator
from types import SimpleNamespace
from typing import Any

from .loading import Handler
from .results import HandlerResult, stream_result
from .threads import agent_loop

_tasks: set[asyncio.Task[None]] = set()


class Execution:
    """One execution of a handler, including any work that it moved to the background."""

    def __init__(self, replied: Callable[[HandlerResult], None], ended: Callable[[], None]) -> None:
        self._replied = replied
        self._ended = ended
        self._unfinished = 1
        self._lock = threading.Lock()
        self._cancelled = False
        self._task: asyncio.Task[None] | None = None
        self._background_name: str | None = None

    @property
    def running(self) -> bool:
        return self._unfinished > 0

    def cancel(self) -> None:
        """Interrupt a coroutine, or a generator at its next item. A plain function runs on."""
        self._cancelled = True
        if self.running:
            agent_loop().call_soon_threadsafe(self._cancel_tasks)

    # `rft_handler(background=True)` tells its host that it is busy through AgentCore's two calls.

    def add_async_task(self, name: str) -> int:
        with self._lock:
            self._unfinished += 1
        return id(self)

    def complete_async_task(self, task_id: int) -> None:
        with self._lock:
            self._unfinished -= 1
            is_last = not self._unfinished
        if is_last:
            self._ended()

    def run_in_thread(self, invoke: Callable[[], Any]) -> None:
        try:
            result = invoke()
            if inspect.isawaitable(result) or inspect.isasyncgen(result):
                self.run_on_loop(lambda: result)  # A plain decorator around an async handler.
                return
            reply = HandlerResult(self._drain(result) if inspect.isgenerator(result) else result)
        except BaseException as error:
            reply = HandlerResult.raised(error)
        self._reply(reply)

    def run_on_loop(self, invoke: Callable[[], Any]) -> None:
        def begin() -> None:
            task = asyncio.ensure_future(self._run_async(invoke))
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)

        agent_loop().call_soon_threadsafe(begin, context=contextvars.Context())

    async def _run_async(self, invoke: Callable[[], Any]) -> None:
        self._task = asyncio.current_task()
        try:
            if self._cancelled:
                raise asyncio.CancelledError
            reply = HandlerResult(await self._finish(invoke()))
        except BaseException as error:
            # Even SystemExit, which would otherwise stop the loop under every other rollout.
            reply = HandlerResult.raised(error)
        self._task = None
        self._reply(reply)

    async def _finish(self, result: Any) -> Any:
        if inspect.isawaitable(result):
            result = await result
        if inspect.isgenerator(result):
            return await asyncio.to_thread(self._drain, result)
        if not inspect.isasyncgen(result):
            return result
        kept = None
        async for event in result:
            kept = stream_result(kept, event)
        return kept

    def _drain(self, events: Generator[Any, Any, Any]) -> Any:
        kept = None
        with contextlib.closing(events):
            try:
                while not self._cancelled:
                    kept = stream_result(kept, next(events))
            except StopIteration as stop:
                return kept if stop.value is None else stop.value
        return None

    def _reply(self, reply: HandlerResult) -> None:
        if self._unfinished > 1 and isinstance(reply.result, dict):
            self._background_name = f"rftkit-rollout-{reply.result.get('rollout_id')}"
        self._replied(reply)
        self.complete_async_task(id(self))

    def _cancel_tasks(self) -> None:
        if self._task is not None:
            self._task.cancel()
        elif self._background_name is not None:
            for task in asyncio.all_tasks():
                if task.get_name() == self._background_name:
                    task.cancel()


class Agent:
    """A loaded handler. Coroutines share the agents' loop, and anything else gets a thread."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._is_async = inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler)
        self._takes_context = _takes_context(handler)

    def start(self, call: Execution, payload: dict[str, Any]) -> None:
        arguments = (payload, _context(call)) if self._takes_context else (payload,)
        invoke = functools.partial(self._handler, *arguments)
        if self._is_async:
            call.run_on_loop(invoke)
        else:
            threading.Thread(
                target=call.run_in_thread, args=(invoke,), name="rftkit-rollout", daemon=True
            ).start()

    def begin(
        self, payload: dict[str, Any], ended: Callable[[], None] = lambda: None
    ) -> tuple[Execution, asyncio.Future[HandlerResult]]:
        """Start a call whose reply and `ended` arrive on the running event loop."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[HandlerResult] = loop.create_future()

        def settle(reply: HandlerResult) -> None:
            if not future.done():
                future.set_result(reply)

        def hand_over(callback: Callable[..., None], *arguments: Any) -> None:
            with contextlib.suppress(RuntimeError):  # The handler outlived the loop.
                loop.call_soon_threadsafe(callback, *arguments)

        call = Execution(functools.partial(hand_over, settle), functools.partial(hand_over, ended))
        self.start(call, payload)
        return call, future


def _takes_context(handler: Handler) -> bool:
    parameters = list(inspect.signature(handler).parameters.values())
    if len(parameters) < 2 or parameters[1].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return False
    return parameters[1].name == "context" or parameters[1].default is inspect.Parameter.empty


def _context(call: Execution) -> SimpleNamespace:
    """Stands in for the second argument that AgentCore and Lambda pass to their handlers."""
    session = str(uuid.uuid4())
    request = SimpleNamespace(app=call, headers={})
    return SimpleNamespace(
        session_id=session, aws_request_id=session, request_headers={}, request=request
    )
