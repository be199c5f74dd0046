"""`rftkit serve`: a run's trained model, or the runtime alone in front of a model server."""

import logging
import re
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from rftkit.cli.options import Port, TlsCert, TlsKey, say
from rftkit.cli.signals import serve_until_stopped
from rftkit.console import PrintableLog
from rftkit.errors import UsageError

_TrainedOption = partial(Option, rich_help_panel="Serving a trained model")
_RecordingOption = partial(Option, rich_help_panel="Recording in front of another server")


def serve(
    run_dir: Annotated[
        Path, Option(help="The run to serve, or with --upstream the folder to record in.")
    ],
    port: Port = 8700,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    public_url: Annotated[
        str | None, Option(help="The URL by which agents elsewhere reach this server.")
    ] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    temperature: Annotated[
        float | None, Option(help="For calls that set none (0). With --upstream, for all (1).")
    ] = None,
    top_p: Annotated[float, Option(help="For calls that set none. With --upstream, for all.")] = 1,
    max_tokens: Annotated[
        int, Option(min=1, help="For calls that set none. With --upstream, the most.")
    ] = 4096,
    step: Annotated[
        str | None, _TrainedOption(help="best, latest or a number.", show_default="best")
    ] = None,
    device: Annotated[
        str | None, _TrainedOption(help="cpu, mps, cuda or cuda:N.", show_default="the fastest")
    ] = None,
    upstream: Annotated[
        str | None,
        _RecordingOption(
            help="The URL of a server with vLLM's API, ending in /v1. Put its key, if it has one, "
            "in RFT_UPSTREAM_API_KEY."
        ),
    ] = None,
    open_: Annotated[
        bool, _RecordingOption("--open", help="Accept any plain rollout id. Loopback only.")
    ] = False,
    model: Annotated[
        str, _RecordingOption(help="The model to sample from.", show_default="the server's first")
    ] = "",
    tools: Annotated[
        Literal["auto", "native", "prompt"],
        _RecordingOption(help="Whether the chat template shows tools, or the prompt must."),
    ] = "auto",
) -> None:
    """Serve a trained model as an OpenAI endpoint, or with --upstream record an agent's calls.

    A trained model's API key is RFT_SERVE_API_KEY, or else a new one, which is printed.
    """
    from rftkit.records import Sampling
    from rftkit.runtime import Standalone
    from rftkit.runtime.serve.recording import ServerAddress, record

    if temperature is None:
        temperature = 1.0 if upstream else 0.0
    if not (0 <= temperature <= 2 and 0 < top_p <= 1):
        raise UsageError("--temperature must be from 0 to 2, and --top-p above 0 and at most 1.")
    sampling = Sampling(temperature, top_p, max_tokens)
    address = ServerAddress(host, port, public_url, tls_cert, tls_key)
    if upstream is None:
        from rftkit.evaluation.checkpoint_snapshot import checkpoint_snapshot
        from rftkit.export.serving import serve_trained

        if open_ or model or tools != "auto":
            raise UsageError("--open, --model and --tools are for recording. Add --upstream.")
        if device and not re.fullmatch(r"cpu|mps|cuda(:[0-9]+)?", device):
            raise UsageError(f"--device must be cpu, mps, cuda or cuda:N, not {device!r}.")
        with checkpoint_snapshot(run_dir, step or "best") as trained:
            name = f"{run_dir.resolve().name}-step-{trained.step}"
            server = partial(serve_trained, trained, name, device, sampling, address, say)
            serve_until_stopped(server)
    else:
        if step or device:
            raise UsageError("--step and --device are for a trained model. Leave out --upstream.")
        if not upstream.rstrip("/").endswith("/v1"):
            raise UsageError("--upstream must end in /v1, as in http://127.0.0.1:8000/v1")
        handler = logging.StreamHandler()
        handler.setFormatter(PrintableLog())
        logging.basicConfig(handlers=[handler])
        logging.getLogger("rftkit").setLevel(logging.INFO)
        standalone = Standalone(model, sampling, open_)
        serve_until_stopped(partial(record, run_dir, upstream, standalone, tools, address, say))
