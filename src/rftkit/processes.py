"""Child processes that end with their parent, even if it is killed with SIGKILL."""

import asyncio
import os
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import IO, Any
from weakref import WeakSet

# Its arguments are the child's id and the grace period in tenths of a second. `read` returns once
# the parent's pipe closes, which the kernel does however the parent dies. It is a process of its
# own, since a thread in the child could not run while native code held the interpreter's lock.
_WATCHDOG = """
trap '' HUP INT TERM
read _
left=$1
[ "$left" -gt 0 ] && kill -s TERM -- "-$0"
while [ $((left -= 1)) -ge 0 ] && kill -0 "$0"; do sleep 0.1; done
kill -s KILL -- "-$0"
"""

# An agent may fork this process, and the fork's copy of a pipe would keep that pipe open.
_pipes: "WeakSet[IO[bytes]]" = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [pipe.close() for pipe in _pipes])


class ChildProcess:
    """Runs a command, and kills its whole process group once it or this process has ended.

    With `grace_seconds` it first gets SIGTERM, and that long to exit. It has a session of its own,
    so Ctrl-C reaches only the parent, which decides how it stops. `options` go to `Popen`.
    """

    def __init__(self, command: Sequence[str], grace_seconds: int = 0, **options: Any) -> None:
        quiet = subprocess.DEVNULL
        options.setdefault("stdin", quiet)
        self._process = subprocess.Popen(command, start_new_session=True, **options)
        try:
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, str(self._process.pid), str(10 * grace_seconds)],
                bufsize=0,  # a buffer has a lock, which a fork could find taken
                stdin=subprocess.PIPE,
                stdout=quiet,
                stderr=quiet,
                start_new_session=True,
            )
        except OSError:
            self._process.kill()
            raise
        assert self._watchdog.stdin is not None
        _pipes.add(self._watchdog.stdin)
        self._stopping = threading.Lock()
        self._status: Future[int] = Future()
        self._status.set_running_or_notify_cancel()  # or a cancelled waiter would cancel it for all
        threading.Thread(target=self._reap, daemon=True).start()

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    def exited(self) -> "asyncio.Future[int]":
        """Its exit status, once it has ended and the rest of its group has been killed."""
        return asyncio.wrap_future(self._status)

    def stop(self) -> None:
        """End it now, and block until it has gone."""
        with self._stopping:
            if self._watchdog.returncode is None:
                self._watchdog.communicate(b"\n")
        self._process.kill()  # in case somebody has killed the watchdog
        self._process.wait()

    def _reap(self) -> None:
        status = self._process.wait()
        self.stop()  # at once, since the system may later give the group's id to a stranger
        self._status.set_result(status)
