"""The runtime with no trainer: it records an agent's calls in front of another model server."""

import asyncio
import gc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rftkit.errors import UsageError
from rftkit.keys import read_key
from rftkit.runtime.model.tools import ToolMode
from rftkit.runtime.rollouts.registry import Standalone
from rftkit.runtime.runtime import Runtime
from rftkit.store import Store


class ServerAddress(NamedTuple):
    """Where `rftkit serve` listens, and how its clients reach it."""

    host: str
    port: int
    public_url: str | None
    tls_cert: Path | None
    tls_key: Path | None


async def record(
    run_dir: Path,
    upstream: str,
    standalone: Standalone,
    tools: ToolMode,
    address: ServerAddress,
    say: Callable[[str], None],
    stop: asyncio.Event,
) -> None:
    with Store.open(run_dir) as store:
        if (first := next(store.rollouts(), None)) and first.slot:
            raise UsageError(
                f"{run_dir} holds a training run. Choose another --run-dir, or leave out "
                "--upstream to serve its model."
            )
        runtime = Runtime(store, tools=tools, standalone=standalone, **address._asdict())
        runtime.set_upstream(upstream, read_key("RFT_UPSTREAM_API_KEY"))
        async with runtime:
            await store.set_run(status="serving")
            gc.freeze()  # Spares the collector from walking every imported module again and again.
            gc.set_threshold(20_000)  # Most of what a call allocates is gone once it is answered.
            say(f"Recording in {store.run_dir}. Ready at {runtime.url}")
            await stop.wait()
        await store.set_run(status="stopped")
