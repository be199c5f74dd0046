"""The Llama family's decoder layer in fewer, larger operations.

With a small model on a CPU, the calls and the passes over memory between the matrix products take
as long as the products themselves. This layer makes four products instead of seven, rotates by one
complex multiplication, and keeps less for the backward pass.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from rftkit.backends.embedded.attention import TreePass
from rftkit.backends.embedded.lora import Lora, LoraLinear

_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


def fuse_layers(model: Any, lora: Lora) -> bool:
    """Replace the model's layers, if it is of the family. Complex numbers need float32."""
    config = model.config
    fits = (
        config.model_type in _FAMILY
        and config.hidden_act == "silu"
        and (model.device.type, model.dtype) == ("cpu", torch.float32)
    )
    if fits:
        layers = model.base_model.layers
        for index in range(len(layers)):
            layers[index] = FusedLayer(layers[index], lora)
    return fits


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, lora: Lora) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.scale, self.head_size = attention.scaling, attention.head_dim
        inputs = [attention.q_proj, attention.k_proj, attention.v_proj]
        self.heads = [len(projection.weight) // self.head_size for projection in inputs]
        # The rotation pairs a head's two halves. Reordering queries and keys alike changes no
        # score, and makes each pair adjacent, as the parts of a complex number are.
        paired = torch.arange(self.head_size).view(2, -1).T.flatten()
        order = torch.arange(sum(self.heads) * self.head_size).view(-1, self.head_size)
        order[: -self.heads[2]] = order[: -self.heads[2], paired]
        self.head_norms = [
            RmsNorm(getattr(attention, name), paired)
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self.norms = [RmsNorm(layer.input_layernorm), RmsNorm(layer.post_attention_layernorm)]
        self.projections: list[LoraLinear] = [
            lora.join(inputs, order.flatten()),
            attention.o_proj,
            lora.join([mlp.gate_proj, mlp.up_proj]),
            mlp.down_proj,
        ]

    def forward(
        self,
        states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        tree_pass: TreePass,
        **unused: object,
    ) -> Tensor:
        to_heads, merge, widen, narrow = (linear.project for linear in self.projections)
        rows = states.flatten(0, -2)
        heads = to_heads(self.norms[0](rows)).view(len(rows), -1, self.head_size)
        queries, keys, values = self.heads
        both, value = heads.split_with_sizes([queries + keys, values], 1)
        if self.head_norms:
            parts = zip(self.head_norms, both.split_with_sizes([queries, keys], 1), strict=True)
            both = torch.cat([norm(part) for norm, part in parts], 1)
        both = _rotated(both, turns_of(*position_embeddings))
        query, key = both.split_with_sizes([queries, keys], 1)
        attended = tree_pass.attend(query, key, value, self.scale).flatten(1)
        rows = merge(attended).add_(rows)
        gated = _gate(widen(self.norms[1](rows)))
        return narrow(gated).add_(rows)


@lru_cache(maxsize=1)  # every layer of a pass is given the same two tensors
def turns_of(cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    return torch.complex(cos[0, :, None, :half], sin[0, :, None, :half]).contiguous()


def _rotated(heads: Tensor, turn: Tensor) -> Tensor:
    pairs = torch.view_as_complex(heads.view(*heads.shape[:2], -1, 2))
    return torch.view_as_real(pairs * turn).flatten(2)


class RmsNorm:
    """The square root of the width is moved into the constants, which saves two operations."""

    def __init__(self, norm: Any, order: Tensor | None = None) -> None:
        weight: Tensor = norm.weight.data if order is None else norm.weight.data[order]
        self.floor = torch.tensor((len(weight) * norm.variance_epsilon) ** 0.5, dtype=weight.dtype)
        self.weight: Tensor = weight * len(weight) ** 0.5

    def __call__(self, rows: Tensor) -> Tensor:
        if rows.requires_grad:
            result: Tensor = _Norm.apply(rows, self.weight, self.floor)
            return result
        return rows.mul(self.weight).div_(_length(rows, self.floor))


def _length(rows: Tensor, floor: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).hypot_(floor)
    return length


def _gate(both: Tensor) -> Tensor:
    if both.requires_grad:
        gated: Tensor = _Gate.apply(both)
        return gated
    gate, signal = both.chunk(2, 1)
    return silu(gate).mul_(signal)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, floor: Tensor) -> Tensor:
        length = _length(rows, floor)
        ctx.save_for_backward(rows, length, weight)
        return (rows * weight).div_(length)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        rows, length, weight = ctx.saved_tensors
        gradient = gradients[0] * weight
        along = (gradient * rows).sum(-1, keepdim=True).div_(length.square())
        return gradient.addcmul_(rows, along, value=-1).div_(length), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _gate(both.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        # Nothing else reads the saved input, so it becomes the gradient in place.
        (both,) = ctx.saved_tensors
        gate, signal = both.chunk(2, 1)
        activated = silu(gate)
        torch.ops.aten.silu_backward(signal.mul_(gradients[0]), gate, grad_input=gate)
        torch.mul(activated, gradients[0], out=signal)
        of_both: Tensor = both.detach()
        return of_both
