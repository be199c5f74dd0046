"""The runtime as its owner sees it: a trainer, or `rftkit serve`."""

import asyncio
import os
import re
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, get_args

from rftkit.chat.formats import ChatFormat
from rftkit.errors import RunError, UsageError
from rftkit.keys import read_key
from rftkit.records import (
    Failure,
    Policy,
    RolloutRecord,
    Sampling,
    Slot,
    SupervisedTurn,
    Transcript,
)
from rftkit.runtime.errors import UpstreamFailure
from rftkit.runtime.gateway import Gateway
from rftkit.runtime.http import listening
from rftkit.runtime.http.access import Access
from rftkit.runtime.http.routes import Routes
from rftkit.runtime.metrics import Metrics
from rftkit.runtime.model.outside_model import OutsideModel
from rftkit.runtime.model.tools import ToolMode
from rftkit.runtime.model.upstream import Upstream
from rftkit.runtime.options import RequestOptions, Warn, warn_once
from rftkit.runtime.rollouts.live_rollout import LiveRollout
from rftkit.runtime.rollouts.registry import ACCOUNT, Rollouts, Standalone
from rftkit.sdk.endpoints import is_loopback_host
from rftkit.store import Store

if TYPE_CHECKING:
    from rftkit.runtime.rollouts.traces import Traces

_OTLP_SETTINGS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Runtime:
    """Serves agents on the caller's event loop while its `async with` block runs.

    `url` is the endpoint to give them. `warn` is told once of each field that is not applied.
    """

    url: str

    def __init__(
        self,
        store: Store,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        public_url: str | None = None,
        tls_cert: listening.PathLike | None = None,
        tls_key: listening.PathLike | None = None,
        tools: ToolMode = "auto",
        standalone: Standalone | None = None,
        requests: RequestOptions | None = None,
        warn: Warn | None = None,
    ) -> None:
        if tools not in get_args(ToolMode):
            raise UsageError(f"tools must be auto, native or prompt, not {tools!r}.")
        exposed = not is_loopback_host(host) or public_url is not None
        is_open = standalone is not None and standalone.open
        if is_open and exposed:
            raise UsageError(
                "--open lets anyone start a rollout, so it works on loopback only. "
                "Leave out either --open, or --host and --public-url."
            )
        self.job_arn = _job_arn(store.run_dir.resolve().name)
        self._store = store
        self._host, self._port, self._tools = host, port, tools
        self._public_url = public_url and listening.checked_url(public_url, "The public URL")
        self._tls = listening.tls_context(tls_cert, tls_key)
        self._standalone = standalone
        self._recorder = store.recorder()
        self._rollouts = Rollouts(self._recorder, standalone, self._ended)
        self._metrics = Metrics(self._rollouts.__len__)
        options = requests or RequestOptions()
        self._gateway = gateway = Gateway(self._recorder, self._metrics, options, warn_once(warn))
        access = Access(self.job_arn, exposed, is_open, read_key("RFT_ADMIN_TOKEN"))
        self._routes = Routes(store, self._rollouts, gateway, self._metrics, access, standalone)
        self._traces: Traces | None = None

    async def __aenter__(self) -> "Runtime":
        async with AsyncExitStack() as resources:
            resources.push_async_callback(self._gateway.close)
            listener = resources.enter_context(listening.bind(self._host, self._port))
            self.url = self._public_url or listening.url_of(listener, self._host, bool(self._tls))
            if self._standalone is None:
                await self._recorder.interrupt_pending()
            if any(map(os.environ.get, _OTLP_SETTINGS)):
                from rftkit.runtime.rollouts.traces import Traces

                self._traces = Traces(self._store)
                resources.push_async_callback(self._traces.close)
            serving = listening.Listener(listener, self._tls).serving(self._routes.app())
            await resources.enter_async_context(serving)
            self._resources = resources.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._resources.aclose()

    @property
    def late_calls(self) -> int:
        """How many calls and reports were refused because their rollout had moved on."""
        return self._metrics.late_calls

    def set_upstream(
        self,
        base_url: str,
        api_key: str | None = None,
        is_ours: bool = False,
        chat_format: ChatFormat | None = None,
    ) -> None:
        """Sample from the server at `base_url`, which ends in /v1. See `ModelServer`."""
        base_url = listening.checked_url(base_url, "The model server's URL")
        self._gateway.set_upstream(Upstream(base_url, api_key), self._tools, is_ours, chat_format)

    async def supervised_turns(self, transcript: Transcript, model: str) -> list[SupervisedTurn]:
        """The transcript's replies, each after the request that the gateway would make of it."""
        assert self._gateway.server is not None
        try:
            return await self._gateway.server.supervised_turns(transcript, model)
        except UpstreamFailure as error:
            raise RunError(f"{error.message} Run the same command to go on.") from None

    async def open_rollout(
        self, slot: Slot, policy: Policy, sampling: Sampling, outside: OutsideModel | None = None
    ) -> LiveRollout:
        """With `outside`, that model answers the rollout, and `sampling` does not apply."""
        return await self._rollouts.open(slot, policy, sampling, outside)

    async def settle(
        self,
        live: LiveRollout,
        rewards: list[float] | None = None,
        failure: Failure | None = None,
        metrics: dict[str, float] | None = None,
    ) -> RolloutRecord:
        """End a rollout with the trainer's outcome, which stands unless the agent has closed it.

        With neither rewards nor a failure it stays ready, unscored. Whoever gave a reward, a
        rollout whose last call the model server could not answer ends as failed.
        """

        async def settle() -> RolloutRecord:
            rollout = await live.settle(rewards, failure, metrics)
            self._rollouts.end(live)
            return rollout

        return await asyncio.shield(settle())

    def _ended(self, rollout: RolloutRecord) -> None:
        self._metrics.count_rollout(rollout)
        if self._traces:
            self._traces.add(rollout)


def _job_arn(run_name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "-", run_name)[:63].strip("-") or "run"
    return f"arn:aws:sagemaker:us-west-2:{ACCOUNT}:job/AgentRFT/{name}"
