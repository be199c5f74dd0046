"""Saves captured calls from threads of its own. What it cannot save, it drops and counts."""

import codecs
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
from dataclasses import dataclass
from pathlib import Path

from rftkit.sdk.capture import exits
from rftkit.sdk.capture.record import Capture, Json
from rftkit.sdk.capture.redaction import redacted
from rftkit.sdk.capture.storage import CALL, Storage, name_of, storage_for, threads_for

logger = logging.getLogger("rftkit")

MAX_WAITING, MAX_WAITING_BYTES = 4096, 64 << 20
# A handler may return a model's stream, for its server to read afterwards.
_STREAM_SECONDS, _POLL_SECONDS = 120.0, 0.5
_WARNING_SECONDS = 60.0

# A child that was forked while another thread imported botocore could never import it.
_opening = threading.Lock()


@dataclass(frozen=True, slots=True, eq=False)
class _Entry:
    capture: Capture
    size: int
    submitted_at: float


class CaptureWriter:
    """The queue of one process for one place. `dropped` counts the calls that were not saved."""

    def __init__(self, root: str, hook: str) -> None:
        # A request is waiting, and pathlib's `expanduser` raises for an unknown user.
        self.root = root if "://" in root else str(Path(os.path.expanduser(root)).absolute())  # noqa: PTH111
        self.dropped = 0
        self._hook_name = hook
        self._storage: Storage | None = None
        self._warned_at = -_WARNING_SECONDS
        self._warned_of = 0
        self._saved_at = 0.0
        self._is_stuck = False
        self._is_ending = False
        lock = threading.RLock()
        self._has_work = threading.Condition(lock)
        self._changed = threading.Condition(lock)
        self._waiting: set[_Entry] = set()
        self._ready: deque[_Entry] = deque()
        self._streaming: deque[tuple[float, _Entry]] = deque()
        self._waiting_bytes = 0
        self._threads = 0
        self._flushes = 0

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            with _opening:
                codecs.lookup("idna")  # or the first connection would import it
                self._storage = self._storage or storage_for(self.root)
        return self._storage

    def submit(self, capture: Capture, patience: float = 0.0) -> None:
        """Queue a call. With `patience` it flushes too, unless that was in vain last time."""
        entry = _Entry(capture, capture.size, time.time())
        with self._changed:
            is_full = (
                len(self._waiting) >= MAX_WAITING
                or self._waiting_bytes + entry.size > MAX_WAITING_BYTES
            )
            if not (is_full or capture.problem):
                self._ready.append(entry)
                self._waiting.add(entry)
                self._waiting_bytes += entry.size
                self._has_work.notify()
                self._add_a_thread_if_needed()
        if is_full or capture.problem:
            self.drop(capture.problem or f"calls come faster than {self.root} takes them")
        elif (patience > 0 or self._is_ending) and not self._is_stuck:
            self._is_stuck = bool(self.flush(patience if patience > 0 else exits.STUCK_SECONDS))

    def flush(self, patience: float = exits.STUCK_SECONDS) -> int:
        """Wait for the calls that are queued now, but for no unfinished stream.

        It gives up once none has been saved for `patience` seconds, and returns how many are left.
        """
        began = time.monotonic()
        with self._changed:
            left = set(self._waiting)
            self._flushes += 1
            self._has_work.notify_all()
        try:
            if not self._threads:  # Python starts none once it is exiting.
                with suppress(IndexError):
                    while True:
                        self._write(self._ready.popleft())
            with self._changed:
                while left := left & self._waiting:
                    seconds = max(began, self._saved_at) + patience - time.monotonic()
                    if seconds <= 0:
                        break
                    self._changed.wait(seconds)
        finally:
            with self._changed:
                self._flushes -= 1
        return len(left)

    def finish(self) -> None:
        """The process is ending. Calls that other threads still make are saved before they end."""
        self._is_ending = True
        lost = self.flush() + self.dropped
        if lost > self._warned_of:
            self._warned_of = lost
            logger.warning("This process is ending, with %d calls not captured in all.", lost)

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
        if self._threads < min(threads_for(self.root), len(self._waiting) - len(self._streaming)):
            # No thread can start once Python is exiting, or when the system has none left.
            with suppress(RuntimeError):
                threading.Thread(target=self._work, name="rftkit-capture", daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        while True:
            self._write(self._next())

    def _write(self, entry: _Entry) -> None:
        try:
            calls, is_open = entry.capture.calls_so_far()
            with self._changed:
                if not self._flushes and _may_go_on(entry, is_open):
                    self._streaming.append((time.monotonic() + _POLL_SECONDS, entry))
                    return
            self._save(entry.capture, calls)
        except Exception as error:
            self.drop(_explained(error, self.root))
        with self._changed:
            self._waiting.discard(entry)
            self._waiting_bytes -= entry.size
            self._changed.notify_all()

    def _next(self) -> _Entry:
        with self._has_work:
            while True:
                if self._streaming and (self._flushes or self._streaming[0][0] < time.monotonic()):
                    return self._streaming.popleft()[1]
                if self._ready:
                    return self._ready.popleft()
                self._has_work.wait(_POLL_SECONDS if self._streaming else None)

    def _save(self, capture: Capture, calls: list[Json]) -> None:
        if not calls:
            return
        payload = capture.payload
        if self._hook_name:
            try:
                calls, payload = redacted(calls, payload, self._hook)
            except Exception as error:
                # Only the type, since a hook's message may quote what it was to remove.
                name = error if isinstance(error, ImportError) else type(error).__name__
                self.drop(f"RFT_CAPTURE_REDACT={self._hook_name} failed ({name})")
                return
        record = capture.record(calls, payload)
        data = json.dumps(record, ensure_ascii=False).encode(errors="replace")
        self.storage.put(name_of(self.root, capture.id, CALL), data + b"\n")
        self._saved_at = time.monotonic()
        self._is_stuck = False

    @functools.cached_property
    def _hook(self) -> Callable[[str], str]:
        hook: Callable[[str], str] = pkgutil.resolve_name(self._hook_name)
        return hook


def _may_go_on(entry: _Entry, is_open: bool) -> bool:
    """Whether to wait for more of a stream. Its usage comes a moment after its ending."""
    now = time.time()
    if entry.capture.failed or now > entry.submitted_at + _STREAM_SECONDS:
        return False
    lately = max(entry.submitted_at, now - _POLL_SECONDS)
    return is_open or any(call.ended_at > lately for call in entry.capture.calls)


def _explained(error: Exception, root: str) -> str:
    if isinstance(error, OSError):
        return f"{root} cannot be written ({error.strerror or error})"
    return f"saving it raised {type(error).__name__}: {error}".rstrip(".")


_writers: dict[tuple[str, str], CaptureWriter] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writers.clear)
    os.register_at_fork(
        before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_opening.release
    )


def _finish_all() -> None:
    for writer in list(_writers.values()):
        writer.finish()


def guard_exits() -> None:
    """If capture is on, have this process save its queue before it ends."""
    if os.environ.get("RFT_CAPTURE"):
        exits.run_at_exit(_finish_all)


def current_writer() -> CaptureWriter | None:
    """The writer that the environment asks for, or None if capture is off."""
    if not (root := os.environ.get("RFT_CAPTURE")):
        return None
    key = root, os.environ.get("RFT_CAPTURE_REDACT", "")
    return _writers.get(key) or _writers.setdefault(key, CaptureWriter(*key))
