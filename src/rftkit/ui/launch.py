"""Gives the dashboard a port, and keeps one ready beside a run that is training."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.runtime import listening

USUAL_PORT = 8710
_LOOPBACK = "127.0.0.1"


def listen(host: str, port: int | None) -> socket.socket:
    """With no port named, the usual one if it is free, so that bookmarks and tunnels last."""
    if port is None:
        with suppress(UsageError):
            return listening.bind(host, USUAL_PORT)
    return listening.bind(host, port or 0)


@asynccontextmanager
async def on_demand(run_dir: Path, port: int | None) -> AsyncIterator[None]:
    """Holds a port on loopback, and starts the dashboard when somebody first connects to it.

    Until then it costs the trainer one socket. After that it is a process of its own, so a search
    never holds the interpreter lock that rollouts need, and a crash leaves training alone.
    """
    loop, folder = asyncio.get_running_loop(), run_dir.absolute()

    def start() -> None:
        loop.remove_reader(listener)
        arguments = [str(folder), str(listener.fileno()), str(os.getpid())]
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "rftkit.ui", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                process_group=0,  # Ctrl-C is for the trainer, which then ends this
            )
        except OSError as error:
            _warn(error)
        else:
            resources.callback(child.wait)
            resources.callback(child.kill)
        listener.close()

    with ExitStack() as resources:
        try:
            listener = resources.enter_context(listen(_LOOPBACK, port))
        except UsageError as error:
            _warn(error)
        else:
            print(f"Dashboard: {listening.url_of(listener, _LOOPBACK, False)}", file=sys.stderr)
            loop.add_reader(listener, start)
            resources.callback(lambda: listener.fileno() < 0 or loop.remove_reader(listener))
        yield


def _warn(error: Exception) -> None:
    print(f"warning: Training goes on without a dashboard. {error}", file=sys.stderr)
