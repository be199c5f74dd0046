"""Saves captured calls from threads of its own. What it cannot save, it drops and counts."""

import atexit
import functools
import json
import logging
import os
import pkgutil
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rftkit.sdk.capture.record import Capture, Json
from rftkit.sdk.capture.redaction import redacted
from rftkit.sdk.capture.storage import CALL, Storage, name_of, storage_for

logger = logging.getLogger("rftkit")

MAX_WAITING, MAX_WAITING_BYTES = 4096, 64 << 20
# A handler may return a model's stream, for its server to read afterwards.
_STREAM_SECONDS, _POLL_SECONDS = 120.0, 0.5
_EXIT_SECONDS, _WARNING_SECONDS = 5.0, 60.0


class Writer:
    """The queue of one process for one place. `dropped` counts the calls that were not saved."""

    def __init__(self, root: str, hook: str) -> None:
        # A request is waiting, and pathlib's `expanduser` raises for an unknown user.
        self.root = root if "://" in root else str(Path(os.path.expanduser(root)).absolute())  # noqa: PTH111
        self.dropped = 0
        self._hook_name, self._warned_at, self._warned_of = hook, -_WARNING_SECONDS, 0
        self._changed = threading.Condition()
        self._ready: deque[tuple[Capture, int, float]] = deque()
        self._streaming: deque[tuple[float, tuple[Capture, int, float]]] = deque()
        self._waiting = self._waiting_bytes = self._threads = self._flushes = 0
        self._most_threads = 1

    @functools.cached_property
    def storage(self) -> Storage:
        storage = storage_for(self.root)
        self._most_threads = storage.threads
        return storage

    def submit(self, capture: Capture) -> None:
        size = capture.size
        with self._changed:
            is_full = self._waiting >= MAX_WAITING or self._waiting_bytes + size > MAX_WAITING_BYTES
            if not (is_full or capture.problem):
                self._waiting, self._waiting_bytes = self._waiting + 1, self._waiting_bytes + size
                self._ready.append((capture, size, time.monotonic() + _STREAM_SECONDS))
                self._changed.notify_all()
                self._add_a_thread_if_needed()
                return
        self.drop(capture.problem or f"calls come faster than {self.root} takes them")

    def flush(self, seconds: float = _EXIT_SECONDS) -> int:
        """Wait for the queue, but for no unfinished stream. Returns how many calls are left."""
        with self._changed:
            self._flushes += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._waiting, seconds)
            self._flushes -= 1
            return self._waiting

    def drop(self, reason: str) -> None:
        with self._changed:
            self.dropped += 1
            if time.monotonic() < self._warned_at + _WARNING_SECONDS and self._warned_of:
                return
            self._warned_at, self._warned_of = time.monotonic(), self.dropped
        logger.warning(
            "A call was not captured, because %s. This process has dropped %d so far.",
            reason,
            self._warned_of,
        )

    def _add_a_thread_if_needed(self) -> None:
        if self._threads < min(self._most_threads, len(self._ready)):
            # No thread can start once Python is exiting, or when the system has none left.
            with suppress(RuntimeError):
                if not self._threads:
                    atexit.register(self._at_exit)
                    # The children of `multiprocessing` end without running `atexit`.
                    threading._register_atexit(self._at_exit)  # type: ignore[attr-defined]
                threading.Thread(target=self._work, name="rftkit-capture", daemon=True).start()
                self._threads += 1

    def _at_exit(self) -> None:
        if self in _writers.values() and (lost := self.flush() + self.dropped) > self._warned_of:
            self._warned_of = lost
            logger.warning("This process is ending, with %d calls not captured in all.", lost)

    def _work(self) -> None:
        while True:
            capture, size, deadline = entry = self._next()
            try:
                calls, is_open = capture.calls_so_far()
                is_open = is_open and not capture.failed
                if is_open and not self._flushes and time.monotonic() < deadline:
                    with self._changed:
                        self._streaming.append((time.monotonic() + _POLL_SECONDS, entry))
                    continue
                self._save(capture, calls)
            except Exception as error:
                self.drop(_explained(error, self.root))
            with self._changed:
                self._waiting, self._waiting_bytes = self._waiting - 1, self._waiting_bytes - size
                self._changed.notify_all()

    def _next(self) -> tuple[Capture, int, float]:
        with self._changed:
            while True:
                if self._streaming and (self._flushes or self._streaming[0][0] < time.monotonic()):
                    return self._streaming.popleft()[1]
                if self._ready:
                    return self._ready.popleft()
                self._changed.wait(_POLL_SECONDS if self._streaming else None)

    def _save(self, capture: Capture, calls: list[Json]) -> None:
        if not calls:
            return
        if self._hook_name:
            try:
                calls = redacted(calls, self._hook)
            except Exception as error:
                # Only the type, since a hook's message may quote what it was to remove.
                name = error if isinstance(error, ImportError) else type(error).__name__
                self.drop(f"RFT_CAPTURE_REDACT={self._hook_name} failed ({name})")
                return
        data = json.dumps(capture.record(calls), ensure_ascii=False).encode(errors="replace")
        self.storage.put(name_of(self.root, capture.id, CALL), data + b"\n")

    @functools.cached_property
    def _hook(self) -> Callable[[str], str]:
        hook: Callable[[str], str] = pkgutil.resolve_name(self._hook_name)
        return hook


def _explained(error: Exception, root: str) -> str:
    if isinstance(error, OSError):
        return f"{root} cannot be written ({error.strerror or error})"
    return f"saving it raised {type(error).__name__}: {error}".rstrip(".")


_writers: dict[tuple[str, str], Writer] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers.clear)


def current_writer() -> Writer | None:
    """The writer that the environment asks for, or None if capture is off."""
    if not (root := os.environ.get("RFT_CAPTURE")):
        return None
    key = root, os.environ.get("RFT_CAPTURE_REDACT", "")
    return _writers.get(key) or _writers.setdefault(key, Writer(*key))
