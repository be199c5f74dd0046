"""Threads that never queue behind one another and never hold up the interpreter's exit."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonExecutor(ThreadPoolExecutor):
    """A daemon thread per call. asyncio accepts only this base class as a default executor."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="rftkit-call", daemon=True).start()
        return future


_executor = DaemonExecutor()
_loop_lock = threading.Lock()


def in_thread(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, whose small pool would limit how many rollouts can wait."""
    return asyncio.wrap_future(_executor.submit(fn, *args, **kwargs))


def agent_loop() -> asyncio.AbstractEventLoop:
    """The process's one loop for agents. A client built at import is bound to it on first use."""
    with _loop_lock:
        return _start_loop()


@cache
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
