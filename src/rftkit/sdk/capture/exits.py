"""Gives the queue its last chance, in each orderly way that a process can end.

`atexit` is not enough. uvicorn ends by raising SIGTERM again with the default action, and forked
children end in `os._exit`. Neither has a hook, so `signal.signal` and `os._exit` are wrapped.
"""

import atexit
import functools
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

STUCK_SECONDS = 10.0
"""Nothing waits any longer for a place that has saved no call in this time."""

_LAMBDAS_MARGIN = 0.5
_WITH_AN_UNKNOWN_DEADLINE = 2.0

_last_work: Callable[[], None] | None = None
_is_forked = False


def run_at_exit(work: Callable[[], None]) -> None:
    """Call it in each process, and from the main thread if possible. Repeats cost little."""
    global _last_work
    _last_work = work
    _wrap_exits()
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and not _is_pool_worker():
        with suppress(ValueError):  # Only the main thread may.
            signal.signal(signal.SIGTERM, _on_sigterm)


def seconds_to_save(host_context: object) -> float:
    """How long a call should wait to be saved, as its process may stop once it has answered.

    Lambda freezes a function then, and waiting must not make it time out. Most hosts give 0.
    """
    if remaining := getattr(host_context, "get_remaining_time_in_millis", None):
        return min(float(remaining()) / 1000 - _LAMBDAS_MARGIN, STUCK_SECONDS)
    if "AWS_LAMBDA_RUNTIME_API" in os.environ or hasattr(host_context, "aws_request_id"):
        return _WITH_AN_UNKNOWN_DEADLINE
    # A forked child that captures only in threads has had no chance to set our handler.
    is_unguarded = _is_forked and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    return STUCK_SECONDS if is_unguarded or _is_pool_worker() else 0.0


def _is_pool_worker() -> bool:
    """`Pool` ends its workers with SIGTERM, and waits for them with no limit.

    Python misses a signal that comes just before it blocks, so a handler there could hang the pool.
    """
    process = sys.modules.get("multiprocessing.process")
    return process is not None and "PoolWorker-" in process.current_process().name


def _finish() -> None:
    if _last_work is not None:
        _last_work()


def _on_sigterm(number: int, frame: object) -> None:
    """Ends the process as the default action does, a little later."""
    global _last_work
    try:
        _finish()
    finally:
        # Some handlers call the one that they replaced, and then do work of their own.
        if signal.getsignal(number) is _on_sigterm:
            _last_work = None
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


@functools.cache
def _wrap_exits() -> None:
    exit_at_once = os._exit
    set_handler = signal.signal

    @functools.wraps(exit_at_once)
    def finish_and_exit(status: int) -> NoReturn:
        try:
            _finish()
        finally:
            exit_at_once(status)

    @functools.wraps(set_handler)
    def set_handler_or_ours(signalnum: int, handler: Any) -> Any:
        is_default = (signalnum, handler) == (signal.SIGTERM, signal.SIG_DFL)
        if is_default and _last_work is not None and not _is_pool_worker():
            handler = _on_sigterm
        return set_handler(signalnum, handler)

    os._exit = finish_and_exit
    signal.signal = set_handler_or_ours
    atexit.register(_finish)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget)


def _forget() -> None:
    """A forked child is left as it would be without capture, until it captures a call itself."""
    global _last_work, _is_forked
    _last_work = None
    _is_forked = True
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
