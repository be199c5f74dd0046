"""LoRA adapters in PEFT's format, computed by a lean layer over the frozen weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear as PeftLinear
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rftkit.backends.embedded.model.architecture import describe_targets, shapes_of, target_modules
from rftkit.backends.embedded.model.matmul import Matmul, MatmulFactory
from rftkit.backends.embedded.model.peft_adapters import keys_of, read_adapter

Weights = dict[str, Tensor]
# For each of `Lora.layers`, its `lora_a` as `[rank, inputs]` and `lora_b` as `[rank, outputs]`.
Adapter = list[tuple[Tensor, ...]]

_WEIGHTS_FILE = "adapter_model.safetensors"


class _Projection(torch.autograd.Function):
    """A `LoraLinear` with its backward pass, since autograd cannot see through a packed weight."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, frozen: Matmul, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        output = frozen.forward(rows)
        ctx.frozen = frozen
        ctx.save_for_backward(rows, frozen.add_lora(output, rows, lora_a, lora_b), lora_a, lora_b)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor, Tensor]:
        rows, low_rank, lora_a, lora_b = ctx.saved_tensors
        frozen, gradient = ctx.frozen, gradients[0].contiguous()
        if ctx.needs_input_grad[0]:
            grad_rows = frozen.backward(gradient)
            grad_low_rank = frozen.add_lora(grad_rows, gradient, lora_b, lora_a)
        else:
            grad_rows, grad_low_rank = None, gradient.mm(lora_b.T)
        grad_a, grad_b = frozen.lora_grad(grad_low_rank, rows), frozen.lora_grad(low_rank, gradient)
        return grad_rows, None, grad_a, grad_b


class LoraLinear(nn.Module):
    """A frozen projection plus `rows @ lora_a.T @ lora_b`, from whichever adapter is selected.

    The adapter is not folded into the weight: several policy steps can then share one copy of the
    model, and nothing is repacked after an update.
    """

    def __init__(
        self, weight: Tensor, bias: Tensor | None, names: list[str], order: Tensor | None = None
    ) -> None:
        """One layer for the model's layers `names`, side by side, with outputs in `order`."""
        super().__init__()
        self.weight, self.bias, self.names, self._order = weight, bias, names, order
        self.frozen = Matmul(weight, bias)
        self.adapter: tuple[Tensor, ...] = ()

    def use_matmul(self, factory: MatmulFactory) -> None:
        self.frozen = factory(self.weight, self.bias)
        self.weight = self.weight.new_empty(0)  # the kernel may keep a smaller copy instead

    def combined(self, weights: Weights, scale: float) -> tuple[Tensor, Tensor]:
        """`lora_a` and `lora_b` for all the layers that it stands for, still in float32."""
        all_a, all_b = zip(
            *((weights[a], weights[b]) for a, b in map(keys_of, self.names)), strict=True
        )
        lora_b = torch.block_diag(*all_b) * scale
        lora_b = lora_b if self._order is None else lora_b[self._order]
        return torch.cat(all_a), lora_b.T.contiguous()

    def project(self, rows: Tensor) -> Tensor:
        if self.adapter and torch.is_grad_enabled():
            tracked: Tensor = _Projection.apply(rows, self.frozen, *self.adapter)
            return tracked
        output = self.frozen.forward(rows)
        if self.adapter:
            self.frozen.add_lora(output, rows, *self.adapter)
        return output

    def forward(self, states: Tensor) -> Tensor:
        return self.project(states.reshape(-1, states.shape[-1])).view(*states.shape[:-1], -1)


class Lora:
    """Puts an adapter on each of `target_modules`. `weights` are the ones being trained."""

    def __init__(self, model: Any, rank: int, alpha: float) -> None:
        model.requires_grad_(False)
        targets = target_modules(model)
        self._config = LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=model.name_or_path,
            r=rank,
            lora_alpha=alpha,  # type: ignore[arg-type]
            target_modules=list(targets),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
        )
        self.rank, self._scale = rank, alpha / rank
        self.description = f"Adapter: rank {rank}, on {describe_targets(model)}"
        self._shapes = shapes_of(targets)
        self.weights: Weights = {}
        self.layers: list[LoraLinear] = []
        inject_adapter_in_model(self._config, model)
        for name, layer in list(model.named_modules()):
            if isinstance(layer, PeftLinear):
                model.set_submodule(name, self._replacement(name, layer))

    def _replacement(self, name: str, layer: Any) -> LoraLinear:
        for key, part in zip(keys_of(name), (layer.lora_A, layer.lora_B), strict=True):
            self.weights[key] = part["default"].weight.data.float().requires_grad_()
        base = layer.get_base_layer()
        weight = base.weight.data.T if isinstance(base, Conv1D) else base.weight.data
        self.layers.append(
            LoraLinear(weight, None if base.bias is None else base.bias.data, [name])
        )
        return self.layers[-1]

    def join(self, layers: list[LoraLinear], order: Tensor | None = None) -> LoraLinear:
        """One layer in place of several that read the same input."""
        rows = slice(None) if order is None else order
        biases = [layer.bias for layer in layers if layer.bias is not None]
        joined = LoraLinear(
            torch.cat([layer.weight for layer in layers])[rows],
            torch.cat(biases)[rows] if biases else None,
            [name for layer in layers for name in layer.names],
            order,
        )
        self.layers = [*(layer for layer in self.layers if layer not in layers), joined]
        return joined

    @torch.no_grad()
    def prepared(self, weights: Weights) -> Adapter:
        """A copy of these weights, in the form that the layers compute with."""
        return [
            tuple(part.to(layer.weight.dtype) for part in layer.combined(weights, self._scale))
            for layer in self.layers
        ]

    def use(self, adapter: Adapter) -> None:
        for layer, parts in zip(self.layers, adapter, strict=True):
            layer.adapter = parts

    def select(self, weights: Weights) -> None:
        """Make the model compute with these weights."""
        self.use(self.prepared(weights))

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Compute with `weights`, and let any number of backward passes add to their gradients."""
        self.select(self.weights)
        leaves = [part for layer in self.layers for part in layer.adapter]
        for leaf in leaves:
            # In bfloat16, a chunk's share would be rounded away once the sum is 256 times larger.
            leaf.requires_grad_().grad_dtype = torch.float32
        yield
        derived = (p for layer in self.layers for p in layer.combined(self.weights, self._scale))
        used = [(p, leaf.grad) for p, leaf in zip(derived, leaves, strict=True)]
        used = [pair for pair in used if pair[1] is not None]
        torch.autograd.backward([part for part, _ in used], [gradient for _, gradient in used])
        self.use([()] * len(self.layers))

    def restore(self, weights: Weights) -> None:
        for key, weight in self.weights.items():
            weight.data.copy_(weights[key])

    def save(self, folder: Path) -> None:
        self._config.save_pretrained(str(folder))
        save_file({k: w.detach().cpu() for k, w in self.weights.items()}, folder / _WEIGHTS_FILE)

    def read(self, folder: Path) -> Weights:
        """An adapter from disk as our weights. Layers and ranks that it lacks start at zero."""
        found, weights = read_adapter(folder, self._shapes), {}
        for name in self._shapes:
            key_a, key_b = keys_of(name)
            a, b = self.weights[key_a].detach().clone(), torch.zeros_like(self.weights[key_b])
            if factors := found.get(name):
                a[: len(factors.a)] = factors.a
                b[:, : len(factors.a)] = factors.b.float() * (factors.scale / self._scale)
            weights[key_a], weights[key_b] = a, b
        return weights
