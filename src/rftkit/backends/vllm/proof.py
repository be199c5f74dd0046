"""Proves that a server applies the whole of an adapter. vLLM only logs a layer that it skips."""

import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from rftkit.backends.embedded.learning.targets import Targets
from rftkit.backends.embedded.model.runner import LoadedModel
from rftkit.backends.embedded.sampling.distribution import Distribution
from rftkit.backends.integrity import ADAPTER_FILES
from rftkit.backends.vllm.client import Client
from rftkit.errors import UsageError

TEXT = "Seven owls met at noon by the old mill, and one of them asked what a ferry ticket costs."
# In nats a token: a probe's least effect, far above rounding, and the most that base models differ.
_EFFECT, _BASE_GAP = 0.5, 1.0
# The server's effect may be off by this share of the learner's. One that it ignores is off by 1.
_TOLERANCE = 0.5
_SCALES = [0.05 * 3**n for n in range(6)]


class Proof:
    """A probe adapter for each kind of layer, with the logprobs that the learner finds under it.

    It is made before the server starts, since the learner may have to leave the GPU for that.
    """

    def __init__(self, model: LoadedModel, folder: Path) -> None:
        self._folder, self.tokens = folder, model.template.encode(TEXT)[: model.window - 1]
        folder.mkdir(parents=True, exist_ok=True)
        model.lora.save(folder)
        self._weights = {key: w.detach().cpu() for key, w in model.lora.weights.items()}
        self._base = self._learners(model, "", 0)
        self._probes: dict[str, tuple[float, Tensor]] = {}
        for kind in dict.fromkeys(map(_kind, self._weights)):
            for scale in _SCALES:
                effect = self._learners(model, kind, scale) - self._base
                self._probes[kind] = scale, effect
                if _size(effect) >= _EFFECT:
                    break

    async def check(
        self, client: Client, loaded: Callable[[Path], AbstractAsyncContextManager[str]]
    ) -> None:
        """Raises `UsageError` unless the server agrees. `loaded` has it serve an adapter."""

        async def servers(kind: str, scale: float) -> Tensor:
            save_file(self._adapter(kind, scale), self._folder / ADAPTER_FILES[1])
            async with loaded(self._folder) as name:
                return torch.tensor(await client.prompt_logprobs(name, self.tokens))

        base = await servers("", 0)
        if not (gap := _size(base - self._base)) <= _BASE_GAP:
            raise UsageError(
                f"The logprobs of the server at {client.url} are {gap:.1f} nats a token from the "
                "learner's, so it has other weights. Serve the very model that `model` names."
            )
        ignored = []
        for kind, (scale, effect) in self._probes.items():
            error = await servers(kind, scale) - base - effect
            if not _size(error) <= _TOLERANCE * max(_size(effect), _EFFECT):
                ignored.append(kind)
        if ignored:
            raise UsageError(
                f"The server at {client.url} does not apply an adapter to these layers as the "
                f"learner does: {', '.join(ignored)}. It would not sample from the model that is "
                'being trained. Use another release of vLLM, or backend.kind = "embedded".'
            )

    def _adapter(self, kind: str, scale: float) -> dict[str, Tensor]:
        generator, adapter = torch.Generator().manual_seed(0), {}
        for key, weight in self._weights.items():
            if _kind(key) != kind:
                adapter[key] = torch.zeros_like(weight)
            else:
                size = scale if "lora_B" in key else weight.shape[1] ** -0.5
                adapter[key] = size * torch.randn(weight.shape, generator=generator)
        return adapter

    def _learners(self, model: LoadedModel, kind: str, scale: float) -> Tensor:
        device = model.plan.device.handle
        model.lora.select({key: w.to(device) for key, w in self._adapter(kind, scale).items()})
        targets = Targets()
        targets.add(self.tokens, dict.fromkeys(range(1, len(self.tokens)), Distribution()))
        return targets.scores(model.runner.backpropagate)


def _kind(key: str) -> str:
    """The layer's name within its block, such as self_attn.q_proj."""
    return re.sub(r"^.*?\.\d+\.|\.lora_[AB]\.weight$", "", key)


def _size(differences: Tensor) -> float:
    return differences.square().mean().sqrt().item()
