"""`rftkit worker`."""

from pathlib import Path
from typing import Annotated

import typer


def worker(
    target: Annotated[
        str, typer.Argument(help="The decorated function, as agent.py:name or module:name.")
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8080,
    host: Annotated[
        str, typer.Option(help="Use 0.0.0.0 to accept other machines, or inside a container.")
    ] = "127.0.0.1",
) -> None:
    """Serve an agent over HTTP, for a trainer whose agent.target is its URL."""
    from rftkit.dispatch.server import serve

    serve(target, Path.cwd(), host, port, ready=typer.echo)
