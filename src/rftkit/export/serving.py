"""Serves a trained model, from a scratch folder so that its run is left as it is."""

import asyncio
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path

from rftkit.backends import Backend, BackendSettings, LearnerSettings, create_backend
from rftkit.concurrency import first_of
from rftkit.errors import RunError
from rftkit.evaluation.checkpoint_snapshot import CheckpointSnapshot
from rftkit.keys import read_key
from rftkit.records import Sampling
from rftkit.runtime.http import listening
from rftkit.runtime.model.upstream import Upstream
from rftkit.runtime.serve.endpoint import Endpoint
from rftkit.runtime.serve.recording import ServerAddress

# The run's device is not among them, since a model is often tried on another machine.
_CARRIED_OVER = ("dtype", "threads", "memory_gb", "max_context")


async def serve_trained(
    model: CheckpointSnapshot,
    name: str,
    device: str | None,
    defaults: Sampling,
    address: ServerAddress,
    say: Callable[[str], None],
    stop: asyncio.Event,
) -> None:
    """Answer OpenAI and Anthropic clients with a checkpoint. `stop` also ends its loading."""
    tls = listening.tls_context(address.tls_cert, address.tls_key)
    url = address.public_url and listening.checked_url(address.public_url, "The public URL")
    given = read_key("RFT_SERVE_API_KEY")
    key = given or f"rft-{secrets.token_urlsafe(24)}"

    async def serve(backend: Backend) -> None:
        try:
            serving = await backend.start(model.requests.chat_format)
            upstream = Upstream(serving.base_url, serving.api_key)
            endpoint = Endpoint(name, serving.policy.model, upstream, key, defaults, model.requests)
            async with endpoint.serving(listening.Listener(bound, tls)):
                # As variables, so that they can be pasted into the agent's shell.
                shown = "$RFT_SERVE_API_KEY" if given else key
                print(f"OPENAI_BASE_URL={url}/v1\nOPENAI_API_KEY={shown}", flush=True)
                say(f"Ready at {url}")
                try:
                    await backend.watch()
                except RunError:
                    raise RunError(
                        "The model's process ended, perhaps for lack of memory. "
                        "Run the same command to serve it again."
                    ) from None
        finally:
            await backend.close()

    with (
        listening.bind(address.host, address.port) as bound,
        tempfile.TemporaryDirectory(prefix="rftkit-serve-") as scratch,
    ):
        url = url or listening.url_of(bound, address.host, bool(tls))
        say(f"Loading {model.base_model} as it was after step {model.step}.")
        await first_of(stop.wait(), serve(_embedded_backend(model, device, Path(scratch))))


def _embedded_backend(model: CheckpointSnapshot, device: str | None, scratch: Path) -> Backend:
    carried = {key: model.config["backend"].get(key) for key in _CARRIED_OVER if model.embedded}
    settings = BackendSettings(**carried, device=device)
    learner = LearnerSettings(
        lora_rank=model.rank, lora_alpha=model.alpha, init_adapter=str(model.adapter)
    )
    return create_backend(model.base_model, settings, learner, scratch)
