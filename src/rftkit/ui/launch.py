"""Gives the dashboard a port, and keeps one ready beside a run that is training."""

import asyncio
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from rftkit.errors import RftError, UsageError
from rftkit.processes import ChildProcess
from rftkit.runtime.http import listening
from rftkit.store import Store
from rftkit.ui.closing import GRACE_SECONDS

USUAL_PORT = 8710
SLOW_START_SECONDS = 20.0
"""A start that takes longer is probably a download, which is worth watching."""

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
        arguments = [str(folder), str(listener.fileno())]
        try:
            child = ChildProcess(
                [sys.executable, "-P", "-m", "rftkit.ui", *arguments],
                grace_seconds=GRACE_SECONDS + 1,  # for open pages to read the run's final state
                pass_fds=[listener.fileno()],
            )
        except OSError as error:
            _warn(error)
        else:
            resources.callback(child.stop)
        listener.close()

    with ExitStack() as resources:
        try:
            listener = resources.enter_context(listen(_LOOPBACK, port))
        except UsageError as error:
            _warn(error)
        else:
            url = listening.url_of(listener, _LOOPBACK, False)
            announcing = loop.create_task(_announce(url, folder, _rollout_count(folder)))
            resources.callback(announcing.cancel)
            loop.add_reader(listener, start)
            resources.callback(lambda: listener.fileno() < 0 or loop.remove_reader(listener))
        yield


async def _announce(url: str, run_dir: Path, before: int) -> None:
    """Print the address at the first new rollout, as a mistake in the set-up would make it dead."""
    deadline = time.monotonic() + SLOW_START_SECONDS
    while _rollout_count(run_dir) <= before and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    print(f"Dashboard: {url}", file=sys.stderr)


def _rollout_count(run_dir: Path) -> int:
    with suppress(RftError), Store.read(run_dir) as store:
        return store.queries().rollout_count()
    return 0


def _warn(error: Exception) -> None:
    print(f"warning: Training goes on without a dashboard. {error}", file=sys.stderr)
