"""Joins the learner to the server: each update is loaded as an adapter before it is announced."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from rftkit.backends.embedded.driver import EmbeddedDriver
from rftkit.backends.embedded.model.devices import find_device
from rftkit.backends.embedded.model.memory_plan import Planner
from rftkit.backends.protocol import Serving, SteerableBackend, Update, UpdateSize
from rftkit.backends.serving.completions import CompletionsSampler
from rftkit.backends.serving.server import ChatServer
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.backends.vllm.adapters import LINKS, Adapters
from rftkit.backends.vllm.client import Client
from rftkit.backends.vllm.launch import ManagedServer
from rftkit.backends.vllm.learner import LearnerOnly
from rftkit.backends.vllm.memory_split import MemorySplit, beside_a_running_server, split
from rftkit.backends.vllm.proof import TEXT
from rftkit.chat.formats import AUTO, LEFT_TO_THE_SERVER
from rftkit.errors import RunError, UsageError
from rftkit.keys import read_key
from rftkit.records import Comparison, Lesson, Policy, SupervisedBatch, SupervisedTurn

logger = logging.getLogger(__name__)

_UNLOAD_SECONDS = 5


def create(
    model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> SteerableBackend:
    if settings.url and settings.command:
        raise UsageError(
            "backend.url names a server that is running, and backend.command starts one. "
            "Remove one of them."
        )
    if settings.server_run_dir and not (settings.url and settings.server_run_dir.startswith("/")):
        raise UsageError(
            "backend.server_run_dir is the absolute path under which the server at backend.url "
            "sees the run folder. Give both, or remove it."
        )
    return VllmBackend(model, settings, learner, run_dir)


class VllmBackend:
    """Serves our chat format from the tokens that vLLM draws, and trains the embedded learner."""

    def __init__(
        self, model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
    ) -> None:
        self._model, self._settings, self._run_dir = model, settings, run_dir
        self.capabilities = settings.capabilities
        self._server = (
            _external_server(settings.url, settings.timeout)
            if settings.url
            else ManagedServer(settings, run_dir)
        )
        self._learner = LearnerOnly(run_dir, settings, learner)
        self._driver = EmbeddedDriver(self._learner, model, learner, run_dir)
        self._adapters: Adapters | None = None
        self._route: ChatServer | None = None

    async def start(self, chat_format: str = AUTO) -> Serving:
        try:
            return await self._start(chat_format)
        except RunError as error:  # a server that fails now is a mistake in the set-up
            raise UsageError(str(error)) from None

    async def _start(self, name: str) -> Serving:
        server, learner = self._server, self._learner
        await asyncio.to_thread(learner.choose_chat_format, self._model, name)
        if name in LEFT_TO_THE_SERVER:
            learner.render_as_vllm_did(isinstance(server, Client) or server.names_tool_parser)
        served = 0
        if isinstance(server, Client):  # before the wait for the model
            served = await server.check_model(learner.start.base, self._settings.max_context)
        self._split = await asyncio.to_thread(self._split_memory, served)
        logger.info("%s", self._split)
        learner.plan = self._split.learner
        learning = await self._driver.start(name)
        self._step = learning.policy.step
        proof = await learner.proof(self._run_dir / LINKS / "probe")
        if self._split.sleep_mode:
            await learner.unload()
        # One after the other, since vLLM measures the GPU's free memory as it starts.
        client = self._client = (
            server if isinstance(server, Client) else await server.start(self._split, learner.start)
        )
        if self._split.sleep_mode:  # a server that cannot sleep must not cost a step's rollouts
            await client.sleep()
            await client.wake_up()
        self._adapters = Adapters(client, self._run_dir, self._settings.server_run_dir)
        sampler, only = CompletionsSampler(client), learner.grammars.only(TEXT)
        await sampler.require_our_distribution((await client.models())[0]["id"], proof.tokens, only)
        await proof.check(client, self._adapters.probing)
        await self._adapters.clear()
        policy = await self.policy(self._step)
        chat = replace(learner.chat, window=min(learner.chat.window, served or sys.maxsize))
        self._route = ChatServer(chat, learner.grammars, sampler)
        url = await self._route.start()
        return replace(learning, base_url=url, api_key=self._route.api_key, policy=policy)

    async def policy(self, step: int) -> Policy:
        assert self._adapters is not None
        return Policy(await self._adapters.serve(step), step)

    async def train(self, groups: Sequence[Comparison], learning_rate: float) -> Update:
        return await self.train_steered(groups, (), UpdateSize(learning_rate))

    async def train_steered(
        self, groups: Sequence[Comparison], lessons: Sequence[Lesson], size: UpdateSize
    ) -> Update:
        async with self._learner_on_gpu():
            update = await self._driver.train_steered(groups, lessons, size)
        return await self._served(update)

    async def go_back(self, step: int) -> Policy:
        async with self._learner_on_gpu():
            self._step = (await self._driver.go_back(step)).step
        return await self.policy(self._step)

    async def supervised_loss(self, turns: Sequence[SupervisedTurn]) -> float:
        async with self._learner_on_gpu():
            return await self._driver.supervised_loss(turns)

    async def turn_problems(self, turns: Sequence[SupervisedTurn]) -> list[str | None]:
        return await self._driver.turn_problems(turns)

    async def train_supervised(self, batches: Sequence[SupervisedBatch]) -> Update:
        async with self._learner_on_gpu():
            update = await self._driver.train_supervised(batches)
        return await self._served(update)

    async def set_reference(self, step: int) -> None:
        await self._driver.set_reference(step)

    async def prune(self, keep: Collection[int]) -> None:
        assert self._adapters is not None
        await self._adapters.keep_only({*keep, self._step})
        await self._driver.prune({*keep, self._step})

    async def watch(self) -> NoReturn:
        if isinstance(self._server, ManagedServer):
            raise RunError(await self._server.ended())
        await self._driver.watch()

    async def close(self) -> None:
        if self._route:
            await self._route.close()
        if self._adapters and isinstance(self._server, Client):
            with suppress(RunError, TimeoutError):  # the next start tries again
                await asyncio.wait_for(self._adapters.clear(), _UNLOAD_SECONDS)
        await self._server.close()
        await self._driver.close()

    def _split_memory(self, served: int) -> MemorySplit:
        """Plan the GPU's memory. `served` is the context length of a server at `backend.url`."""
        server, settings = self._server, self._settings
        start = self._learner.start
        planner = Planner.of(start.base, find_device(settings), settings, start.learner.lora_rank)
        planner = replace(planner, samples=False)
        if isinstance(server, Client):  # it has taken its share already
            return beside_a_running_server(planner, served)
        return split(planner, server.gpu_memory_utilization, server.multi_gpu)

    @asynccontextmanager
    async def _learner_on_gpu(self) -> AsyncIterator[None]:
        """In sleep mode, vLLM sleeps and the learner is loaded for the length of the block."""
        if self._split.sleep_mode:
            await self._client.sleep()
            await self._learner.load()
        yield
        if self._split.sleep_mode:
            await self._learner.unload()
            await self._client.wake_up()

    async def _served(self, update: Update) -> Update:
        self._step = update.policy.step
        return replace(update, policy=await self.policy(self._step))


def _external_server(url: str, timeout: float) -> Client:
    parts = urlsplit(url)
    if parts.query:
        raise UsageError("backend.url takes no query. Put the server's key in VLLM_API_KEY.")
    key = read_key("VLLM_API_KEY")
    return Client(url.rstrip("/") + ("" if parts.path.strip("/") else "/v1"), key, timeout)
