"""`rftkit serve`: the runtime alone, in front of a model server."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Coroutine
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rftkit.errors import UsageError

if TYPE_CHECKING:
    from rftkit.runtime import Runtime
    from rftkit.store import Store


class Tools(str, Enum):
    AUTO = "auto"
    NATIVE = "native"
    PROMPT = "prompt"


def serve(
    upstream: Annotated[
        str,
        typer.Option(
            help="The vLLM-shaped server's URL, ending in /v1. Put its key, if it has one, "
            "in RFT_UPSTREAM_API_KEY."
        ),
    ],
    run_dir: Annotated[Path, typer.Option(help="The folder to record in.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8700,
    open_: Annotated[
        bool, typer.Option("--open", help="Accept any plain rollout id. Loopback only.")
    ] = False,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    public_url: Annotated[
        str | None, typer.Option(help="The URL by which agents elsewhere reach this server.")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate, for HTTPS.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's PEM key.")] = None,
    model: Annotated[
        str, typer.Option(help="The model to sample from.", show_default="the server's first")
    ] = "",
    temperature: Annotated[float, typer.Option(help="Replaces every agent's own.")] = 1.0,
    top_p: Annotated[float, typer.Option(help="Replaces every agent's own.")] = 1.0,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most that one turn samples.")] = 4096,
    tools: Annotated[
        Tools, typer.Option(help="Whether the chat template shows tools, or the prompt must.")
    ] = Tools.AUTO,
) -> None:
    """Record agents' model calls and rewards, without training."""
    from rftkit.runtime import Runtime, Standalone
    from rftkit.store import Sampling, Store

    if not upstream.rstrip("/").endswith("/v1"):
        raise UsageError("--upstream must end in /v1, as in http://127.0.0.1:8000/v1")
    if not (0 <= temperature <= 2 and 0 < top_p <= 1):
        raise UsageError("--temperature must be from 0 to 2, and --top-p above 0 and at most 1.")
    standalone = Standalone(model, Sampling(temperature, top_p, max_tokens), open_)
    with Store.open(run_dir) as store:
        if any(rollout.slot for rollout in islice(store.rollouts(), 1)):
            raise UsageError(f"{run_dir} holds a training run. Choose another --run-dir.")
        runtime = Runtime(
            store,
            host=host,
            port=port,
            public_url=public_url,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tools=tools.value,
            standalone=standalone,
        )
        _run(_serve_until_stopped(runtime, store, upstream))


def _run(main: Coroutine[None, None, None]) -> None:
    if sys.platform == "win32":
        asyncio.run(main)
    else:
        import uvloop

        uvloop.run(main)


async def _serve_until_stopped(runtime: "Runtime", store: "Store", upstream: str) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rftkit").setLevel(logging.INFO)
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    runtime.set_upstream(upstream, os.environ.get("RFT_UPSTREAM_API_KEY"))
    async with runtime:
        await store.set_run(status="serving")
        gc.freeze()  # Spares the collector from walking every imported module, again and again.
        print(f"Recording in {store.run_dir}. Ready at {runtime.url}", file=sys.stderr, flush=True)
        await stop.wait()
    await store.set_run(status="stopped")
