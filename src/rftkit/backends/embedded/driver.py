"""Drives the embedded learner, which can do more than ART's protocol asks of a backend."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from rftkit.backends.art_driver import ArtDriver
from rftkit.backends.embedded.backend import EmbeddedBackend
from rftkit.backends.protocol import Serving, SteerableBackend, Update, UpdateSize
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.chat.formats import AUTO
from rftkit.records import Comparison, Lesson, Policy, SupervisedBatch, SupervisedTurn


def create(
    model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> SteerableBackend:
    backend = EmbeddedBackend(run_dir, settings, learner)
    return EmbeddedDriver(backend, model, learner, run_dir, settings.capabilities)


class EmbeddedDriver(ArtDriver):
    """An `ArtDriver` that is also a `SteerableBackend`."""

    _backend: EmbeddedBackend

    async def start(self, chat_format: str = AUTO) -> Serving:
        backend, name = self._backend, self._model.base_model
        chosen = await asyncio.to_thread(backend.choose_chat_format, name, chat_format)
        serving = await self._register()
        return replace(serving, is_ours=True, chat_format=chosen, width=backend.width)

    async def train(self, groups: Sequence[Comparison], learning_rate: float) -> Update:
        return await self.train_steered(groups, (), UpdateSize(learning_rate))

    async def train_steered(
        self, groups: Sequence[Comparison], lessons: Sequence[Lesson], size: UpdateSize
    ) -> Update:
        result = await self._backend.train(
            self._model,
            groups,
            learning_rate=size.learning_rate,
            size=size,
            lessons=lessons,
            **self._keywords,
        )
        return self._update(result.step, result.metrics)

    async def turn_problems(self, turns: Sequence[SupervisedTurn]) -> list[str | None]:
        return await self._backend.turn_problems(turns)

    async def train_supervised(self, batches: Sequence[SupervisedBatch]) -> Update:
        metrics = await self._backend.train_supervised(batches)
        return self._update(await self._model.get_step(), metrics)

    async def watch(self) -> NoReturn:
        await self._backend.watch_device()

    async def go_back(self, step: int) -> Policy:
        return self._policy_at(await self._backend.go_back(step))

    async def supervised_loss(self, turns: Sequence[SupervisedTurn]) -> float:
        return await self._backend.supervised_loss(turns)
