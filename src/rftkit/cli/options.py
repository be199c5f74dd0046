"""What the commands that take a config have in common."""

import asyncio
import signal
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

T = TypeVar("T")

_STOPPING = (signal.SIGINT, signal.SIGTERM)

ConfigArgument = Annotated[Path, typer.Argument(help="An rft.toml, or the folder that holds it.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.steps=5."),
]


def run_until_stopped(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. Ctrl-C or SIGTERM lets it clean up, and a second one does not wait."""
    received: list[int] = []

    async def main() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)

        def stop(number: int) -> None:
            received.append(number)
            for each in _STOPPING:
                loop.remove_signal_handler(each)
                signal.signal(each, signal.SIG_DFL)
            task.cancel()

        for number in _STOPPING:
            loop.add_signal_handler(number, stop, number)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        print("Stopped. Run the same command to go on.", file=sys.stderr)
        raise typer.Exit(128 + received[0]) from None
