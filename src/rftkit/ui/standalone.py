"""The dashboard with no trainer, as `rftkit ui` serves it for any number of runs."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.keys import read_key
from rftkit.runtime.http.listening import url_of
from rftkit.sdk.endpoints import is_loopback_host
from rftkit.ui.launch import listen
from rftkit.ui.runs import find_runs
from rftkit.ui.server import Dashboard


async def serve_dashboard(
    folders: list[Path],
    host: str,
    port: int | None,
    other_names: list[str],
    tls: ssl.SSLContext | None,
    say: Callable[[str], None],
    stop: asyncio.Event,
) -> None:
    for folder in folders:
        if not find_runs([folder]):
            reason = "holds no run" if folder.is_dir() else "is not a folder"
            raise UsageError(
                f"{folder} {reason}. Name a folder that `rftkit train` or `rftkit serve` wrote, "
                "or one up to two levels above it."
            )
    token, names = read_key("RFT_ADMIN_TOKEN"), set()
    if other_names or not is_loopback_host(host):
        if not token:
            raise UsageError(
                "Beyond loopback the dashboard needs an admin token. Set RFT_ADMIN_TOKEN, or "
                "leave out --host and --allow-host and use an SSH tunnel."
            )
        names = {name.lower() for name in (host, socket.gethostname(), *other_names)}
    with listen(host, port) as listener:
        async with Dashboard(folders, token, names).serving(listener, tls):
            say(f"Dashboard: {url_of(listener, host, bool(tls))}")
            await stop.wait()
