"""Drives any `art.Backend`. ART's private method names are called here and nowhere else."""

import asyncio
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

import art

from rftkit.backends.protocol import Serving, Update
from rftkit.backends.settings import LearnerSettings
from rftkit.backends.trajectories import to_art
from rftkit.store import Policy
from rftkit.store.groups import Group


class ArtDriver:
    shows_tools = restores_optimizer = False

    def __init__(
        self, backend: art.Backend, model: str, learner: LearnerSettings, run_dir: Path
    ) -> None:
        self._backend, self._keywords = backend, learner.loss_keywords()
        self._model: art.TrainableModel[Any, Any] = art.TrainableModel(
            name="policy",
            run_name=run_dir.resolve().name,
            project="rftkit",
            base_model=model,
            base_path=str(run_dir / "art"),
            lora_config={"rank": learner.lora_rank, "alpha": learner.lora_alpha},
            report_metrics=[],
        )
        asked = getattr(backend, "_supports_concurrent_training_and_inference", None)
        self.serves_while_training = bool(asked and asked(self._model))

    async def start(self) -> Serving:
        model = self._model
        await model.register(self._backend)
        policy = await self.policy(await model.get_step())
        return Serving(model.inference_base_url or "", model.inference_api_key or "", policy)

    async def policy(self, step: int) -> Policy:
        return Policy(self._model.get_inference_name(step=step), step)

    async def train(self, groups: Sequence[Group], learning_rate: float) -> Update:
        converted = [to_art(group) for group in groups]
        result = await self._backend.train(
            self._model, converted, learning_rate=learning_rate, **self._keywords
        )
        metrics = dict(result.metrics)
        sampled = sum(len(t.token_ids) for group in groups for m in group for t in m.turns)
        trained = int(metrics.pop("trained_tokens", sampled))
        return Update(await self.policy(result.step), trained, metrics)

    async def prune(self, keep: Collection[int]) -> None:
        await self._backend._delete_checkpoint_files(self._model, sorted(keep))

    async def watch(self) -> NoReturn:
        """A backend in this process can fail only in one of its calls."""
        while True:
            await asyncio.Event().wait()

    async def close(self) -> None:
        await self._backend.close()
