"""ART's `TinkerNativeBackend`, with our checkpoints and optimiser values, and without its server.

Left alone, it goes on from the newest checkpoint that Tinker holds, even if no step recorded it,
never deletes one, and answers anybody on the network at the key owner's expense.
"""

import asyncio
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import art
import numpy as np
import tinker
from art.tinker_native import TinkerNativeBackend
from art.tinker_native.backend import ModelState

from rftkit import keys
from rftkit.backends.agreement import agreement
from rftkit.backends.art.patching import overrides, replace
from rftkit.backends.checkpoints import Checkpoints
from rftkit.errors import UsageError

_ADDRESS_FILE = "tinker.json"
_CLOSING_SECONDS = 10
# The mirror may be some steps behind, and another machine must be able to go on from it.
_PRUNED_TTL_SECONDS = 24 * 3600
# The embedded learner's values.
_ADAM = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.1, "grad_clip_norm": 0.1}


def without_key(error: BaseException) -> str:
    return keys.without_key(str(error), os.environ["TINKER_API_KEY"])


async def end_session(client: tinker.ServiceClient) -> None:
    with suppress(tinker.TinkerError, TimeoutError):  # it also ends once its heartbeats stop
        async with asyncio.timeout(_CLOSING_SECONDS):
            await client.close("success")


@overrides(
    "_build_model_state",
    "_list_checkpoints",
    "_delete_checkpoint_files",
    "_prepare_backend_for_training",
    "_get_sampler_client",
)
class NativeBackend(TinkerNativeBackend):
    """Keeps the addresses of Tinker's checkpoints in ours, so that rewinding a run rewinds both."""

    def __init__(self, run_dir: Path) -> None:
        # Tinker's SDK would send it untrimmed, and ART prints a key that is passed to it.
        os.environ["TINKER_API_KEY"] = keys.read_key("TINKER_API_KEY")
        super().__init__(path=str(run_dir / "art"))
        self._checkpoints = Checkpoints(run_dir)

    async def train(  # type: ignore[override]
        self,
        model: Any,
        trajectory_groups: Iterable[art.TrajectoryGroup],
        *,
        learning_rate: float,
        loss_fn: Any = "cispo",
        epsilon: float | None = None,
        epsilon_high: float | None = None,
        kl_penalty_coef: float = 0.0,
    ) -> art.TrainResult:
        state, ppo = self._state, loss_fn == "ppo"
        # The defaults of ART's own loss, which are not Tinker's.
        low = epsilon if epsilon is not None else 0.2 if ppo else 1.0
        high = epsilon_high if epsilon_high is not None else low if ppo else 4.0
        client, recording = state.training_client, _RecordingClient(state.training_client)
        replace(state, "training_client", recording)
        try:
            result = await super().train(
                model,
                trajectory_groups,
                learning_rate=learning_rate,
                loss_fn=loss_fn,
                loss_fn_config={"clip_low_threshold": 1 - low, "clip_high_threshold": 1 + high},
                adam_params=tinker.AdamParams(learning_rate=learning_rate, **_ADAM),
                kl_penalty_coef=kl_penalty_coef,
                save_checkpoint=True,
            )
        finally:
            state.training_client = client
        if not recording.data:
            return art.TrainResult(result.step, {"trained_tokens": 0})
        self._record(result.step)
        metrics = {name: value for name, value in result.metrics.items() if name != "loss:sum"}
        tokens = metrics["data/step_trainable_assistant_tokens"]
        if "loss:sum" in result.metrics:
            metrics["loss"] = result.metrics["loss:sum"] / tokens
        return art.TrainResult(result.step, metrics | await recording.agreement())

    async def close(self) -> None:
        await super().close()
        for state in self._model_state.values():
            await end_session(state.service_client)

    async def _build_model_state(self, model: Any) -> ModelState:
        self._state = state = await super()._build_model_state(model)
        if not self._checkpoints.steps():
            self._record(0)
        # A run from the mirror may need checkpoints that the lost machine had already released.
        await self._expire(self._checkpoints.steps(), None)
        return state

    async def _list_checkpoints(
        self, rest_client: Any, tinker_run_ids: list[str]
    ) -> tuple[dict[int, str], dict[int, str]]:
        found = {step: self._addresses(step) for step in self._checkpoints.steps()}
        return (
            {step: paths["state"] for step, paths in found.items() if "state" in paths},
            {step: paths["sampler"] for step, paths in found.items()},
        )

    async def _delete_checkpoint_files(self, model: Any, steps_to_keep: list[int]) -> None:
        state = self._state
        kept = {*steps_to_keep, state.current_step}
        old = set(self._checkpoints.steps()) - kept
        await self._expire(old, _PRUNED_TTL_SECONDS)
        self._checkpoints.keep_only(kept)
        for step in old:
            state.sampler_clients.pop(step, None)
            state.sampler_checkpoint_paths.pop(step, None)
            state.training_checkpoint_paths.pop(step, None)

    async def _prepare_backend_for_training(
        self, model: Any, config: Any = None
    ) -> tuple[str, str]:
        return "", ""  # `TinkerDriver` serves it

    @property
    def renderer(self) -> Any:
        """The model's renderer in Tinker's cookbook."""
        return self._state.renderer

    async def sampling_client(self, step: int) -> tinker.SamplingClient | None:
        if step not in self._state.sampler_checkpoint_paths:
            return None
        return await self._get_sampler_client(self._state, step)

    async def _expire(self, steps: Iterable[int], seconds: int | None) -> None:
        async def expire(path: str) -> None:
            # One that has gone needs no date, and a compatible service may not take any.
            with suppress(tinker.NotFoundError):
                await rest.set_checkpoint_ttl_from_tinker_path_async(path, seconds)

        rest = self._state.rest_client
        await asyncio.gather(*(expire(p) for s in steps for p in self._addresses(s).values()))

    def _record(self, step: int) -> None:
        paths = {"sampler": self._state.sampler_checkpoint_paths[step]}
        if step:  # step 0 is made afresh from the seed
            paths["state"] = self._state.training_checkpoint_paths[step]
        with self._checkpoints.writing(step) as folder:
            (folder / _ADDRESS_FILE).write_text(json.dumps(paths))

    def _addresses(self, step: int) -> dict[str, str]:
        file = self._checkpoints.open(step) / _ADDRESS_FILE
        try:
            return dict(json.loads(file.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise UsageError(
                f"{file} is missing or damaged, so this run cannot go on with Tinker. "
                "Start a new one with --run-dir."
            ) from None


class _RecordingClient:
    """A training client that remembers its forward pass, whose logprobs ART throws away."""

    def __init__(self, client: tinker.TrainingClient) -> None:
        self._client = client
        self.data: list[tinker.Datum] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def forward_backward(self, data: list[tinker.Datum], **options: Any) -> Any:
        self.data = data
        self._output = asyncio.ensure_future(self._client.forward_backward(data, **options))
        return self._output

    async def agreement(self) -> dict[str, float]:
        """How the trainer's logprobs compare with the sampler's, over tokens with an advantage."""
        gaps = []
        for datum, found in zip(self.data, (await self._output).loss_fn_outputs, strict=True):
            given = {name: values.to_numpy() for name, values in datum.loss_fn_inputs.items()}
            gap = found["logprobs"].to_numpy() - given["logprobs"]
            gaps.append(gap[given["advantages"] != 0])
        return agreement(np.concatenate(gaps))
