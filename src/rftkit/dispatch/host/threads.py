"""Threads that never queue behind one another and never hold up the interpreter's exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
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


def in_thread(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, whose small pool would limit how many rollouts can wait."""
    return asyncio.wrap_future(_executor.submit(partial(fn, *args, **kwargs)))
