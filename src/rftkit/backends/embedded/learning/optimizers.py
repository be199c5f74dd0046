"""The adapter's two optimisers, and their state as a checkpoint holds it."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from rftkit.backends.embedded.model.peft_adapters import unnested

Rule = Literal["adam", "muon"]

# ART's values on a GPU, so that a rate that is tuned here carries over.
_BETAS, _WEIGHT_DECAY = (0.9, 0.99), 0.1
_MUON_MOMENTUM, _MUON_STATE = 0.9, "momentum_buffer"


class Optimizers:
    """AdamW takes the steps of a given rate, and Muon those of an update that sizes itself.

    Most of a small batch's gradient lies in one direction, which makes a reply more or less likely
    on every task alike. Adam spends an update's movement there, until the rarer replies are no
    longer tried. Muon steps equally far in each direction, so it learns to tell the tasks apart.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = dict(sorted(weights.items()))
        self.parameters = list(self._weights.values())
        self._optimizers: dict[Rule, torch.optim.Optimizer] = {
            "adam": torch.optim.AdamW(
                self.parameters, betas=_BETAS, weight_decay=_WEIGHT_DECAY, fused=True
            ),
            "muon": torch.optim.Muon(
                self.parameters,
                momentum=_MUON_MOMENTUM,
                weight_decay=_WEIGHT_DECAY,
                adjust_lr_fn="match_rms_adamw",
            ),
        }

    def step(self, rule: Rule, learning_rate: float) -> None:
        optimizer = self._optimizers[rule]
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()

    def damp(self, share: float) -> None:
        """Keep only this share of Muon's momentum."""
        for state in self._optimizers["muon"].state.values():
            state[_MUON_STATE].mul_(share)

    def state(self) -> dict[str, Tensor]:
        """One tensor for each kind of state: writing a thousand small ones takes far longer."""
        joined = {}
        for optimizer in self._optimizers.values():
            states = [optimizer.state[weight] for weight in self.parameters]
            for name in states[0]:
                joined[name] = torch.cat([each[name].flatten() for each in states]).cpu()
        return joined

    def restore(self, state: Mapping[str, Tensor], saved: Mapping[str, torch.Size]) -> None:
        """`saved` has the shapes of the checkpoint's own weights, as 0.1.0 adapted more layers."""
        for optimizer in self._optimizers.values():
            optimizer.state.clear()
        ours = {unnested(key): weight for key, weight in self._weights.items()}
        keys = sorted(saved)
        for name, joined in state.items():
            optimizer = self._optimizers["muon" if name == _MUON_STATE else "adam"]
            shapes = [() if name == "step" else saved[key] for key in keys]
            parts = joined.split([math.prod(shape) for shape in shapes])
            for key, part, shape in zip(keys, parts, shapes, strict=True):
                weight = ours.get(unnested(key))
                if weight is not None:
                    value = part.view(shape).to(weight.device, copy=True)
                    optimizer.state[weight][name] = _widened(value, weight) if shape else value


def _widened(moment: Tensor, weight: Tensor) -> Tensor:
    """With zeros for the ranks that a checkpoint lacks. The fused optimiser checks no shape."""
    wide = torch.zeros_like(weight)
    wide[: moment.shape[0], : moment.shape[1]] = moment
    return wide
