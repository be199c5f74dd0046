"""Calls a handler of any kind, away from the caller's own thread and event loop."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from .errors import describe
from .loading import Handler
from .threads import DaemonExecutor


@dataclass(frozen=True)
class Reply:
    """What a handler returned (the last item, if it streams), or what it raised."""

    result: Any = None
    error: str | None = None


class Call:
    """One execution. `done` is called once, from any thread, when the handler has really ended."""

    def __init__(
        self, handler: Handler, payload: dict[str, Any], done: Callable[[Reply], None]
    ) -> None:
        self._done = done
        self._cancelled = False
        self._task: asyncio.Task[None] | None = None
        self.ended = False
        invoke = functools.partial(handler, payload, *_extra_arguments(handler))
        if inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler):
            self._on_loop(invoke)
        else:
            threading.Thread(
                target=self._run_sync, args=(invoke,), name="rftkit-rollout", daemon=True
            ).start()

    def cancel(self) -> None:
        """Interrupt a coroutine, or a generator at its next item. A plain function runs on."""
        self._cancelled = True
        if (task := self._task) is not None:
            task.get_loop().call_soon_threadsafe(task.cancel)

    def _run_sync(self, invoke: Callable[[], Any]) -> None:
        try:
            result = invoke()
            if inspect.isawaitable(result) or inspect.isasyncgen(result):
                # A plain decorator around an async handler.
                self._on_loop(lambda: result)
                return
            reply = Reply(self._drain(result) if inspect.isgenerator(result) else result)
        except BaseException as error:
            reply = Reply(error=describe(error))
        self._end(reply)

    def _drain(self, items: Any) -> Any:
        last = None
        with contextlib.closing(items):
            for item in items:
                last = item
                if self._cancelled:
                    break
        return last

    def _on_loop(self, invoke: Callable[[], Any]) -> None:
        def begin() -> None:
            task = asyncio.ensure_future(self._run_async(invoke))
            _running.add(task)
            task.add_done_callback(_running.discard)

        _agent_loop().call_soon_threadsafe(begin, context=contextvars.Context())

    async def _run_async(self, invoke: Callable[[], Any]) -> None:
        self._task = asyncio.current_task()
        try:
            if self._cancelled:
                raise asyncio.CancelledError
            reply = Reply(await _last_of(invoke()))
        except BaseException as error:
            # Even SystemExit, which would otherwise stop the loop under every other rollout.
            reply = Reply(error=describe(error))
        self._task = None
        self._end(reply)

    def _end(self, reply: Reply) -> None:
        self.ended = True
        self._done(reply)


def begin_call(handler: Handler, payload: dict[str, Any]) -> tuple[Call, asyncio.Future[Reply]]:
    """Start a call whose reply arrives on the running event loop."""
    loop = asyncio.get_running_loop()
    reply: asyncio.Future[Reply] = loop.create_future()

    def settle(value: Reply) -> None:
        if not reply.done():
            reply.set_result(value)

    def done(value: Reply) -> None:
        with contextlib.suppress(RuntimeError):  # The handler outlived the loop.
            loop.call_soon_threadsafe(settle, value)

    return Call(handler, payload, done), reply


async def _last_of(result: Any) -> Any:
    if inspect.isawaitable(result):
        result = await result
    last = result
    if inspect.isasyncgen(result):
        last = None
        async for item in result:
            last = item
    elif inspect.isgenerator(result):
        last = await asyncio.to_thread(functools.reduce, lambda _, item: item, result, None)
    return last


def _extra_arguments(handler: Handler) -> tuple[Any, ...]:
    """A stand-in for the context that AgentCore and Lambda pass to handlers that ask for one."""
    code = getattr(inspect.unwrap(handler), "__code__", None)
    if code is None or code.co_varnames[: code.co_argcount][1:2] != ("context",):
        return ()
    session = str(uuid.uuid4())
    return (
        SimpleNamespace(
            session_id=session, aws_request_id=session, request_headers={}, request=None
        ),
    )


_running: set[asyncio.Task[None]] = set()
_loop_lock = threading.Lock()


def _agent_loop() -> asyncio.AbstractEventLoop:
    """The process's one loop for agents. A client built at import is bound to it on first use."""
    with _loop_lock:
        return _start_loop()


@functools.cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(DaemonExecutor())

    def serve() -> None:
        asyncio.set_event_loop(loop)
        while True:
            # A task that the agent spawned can raise these out of the loop itself.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="rftkit-agents", daemon=True).start()
    return loop
