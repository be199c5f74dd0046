"""Runs a command for as long as standard input stays open, then ends all that it started.

The kernel closes that pipe however its other end dies, even by SIGKILL. This file is run by its
path and imports nothing of ours.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

_GRACE_SECONDS = 5


def _run(command: list[str]) -> int:
    over = threading.Event()

    def until(wait: Any) -> None:
        wait()
        over.set()

    signal.signal(signal.SIGTERM, lambda *_: over.set())
    # A group of its own, because vLLM's engine and workers are further processes.
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    for wait in (server.wait, lambda: os.read(0, 1)):
        threading.Thread(target=until, args=[wait], daemon=True).start()
    over.wait()
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(_run(sys.argv[1:]))
