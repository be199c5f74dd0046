"""The Llama family's decoder layer in fewer, larger operations.

With a small model on a CPU, the calls and the passes over memory between the matrix products take
as long as the products themselves. This layer makes four products instead of seven, rotates by one
complex multiplication, and keeps less for the backward pass.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from rftkit.backends.embedded.attention import TreePass
from rftkit.backends.embedded.lora import Lora

_FAMILY = ("llama", "mistral", "qwen2", "qwen3")


def fuse_layers(model: Any, lora: Lora) -> None:
    """Replace the model's layers, if it is of the family. Complex numbers need float32."""
    config = model.config
    if (
        config.model_type in _FAMILY
        and config.hidden_act == "silu"
        and (model.device.type, model.dtype) == ("cpu", torch.float32)
    ):
        layers = model.base_model.layers
        for index in range(len(layers)):
            layers[index] = _FusedLayer(layers[index], lora)


class _FusedLayer(nn.Module):
    def __init__(self, layer: Any, lora: Lora) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self._scale, self._head_size = attention.scaling, attention.head_dim
        inputs = [attention.q_proj, attention.k_proj, attention.v_proj]
        self._heads = [len(projection.weight) // self._head_size for projection in inputs]
        # The rotation pairs a head's two halves. Reordering queries and keys alike changes no
        # score, and makes each pair adjacent, as the parts of a complex number are.
        paired = torch.arange(self._head_size).view(2, -1).T.flatten()
        order = torch.arange(sum(self._heads) * self._head_size).view(-1, self._head_size)
        order[: -self._heads[2]] = order[: -self._heads[2], paired]
        self._head_norms = [
            _rms_norm(getattr(attention, name), paired)
            for name in ("q_norm", "k_norm")
            if hasattr(attention, name)
        ]
        self._norms = [_rms_norm(layer.input_layernorm), _rms_norm(layer.post_attention_layernorm)]
        self._to_heads = lora.join(inputs, order.flatten()).project
        self._from_heads: Callable[[Tensor], Tensor] = attention.o_proj.project
        self._widen = lora.join([mlp.gate_proj, mlp.up_proj]).project
        self._narrow: Callable[[Tensor], Tensor] = mlp.down_proj.project

    def forward(
        self,
        states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        tree_pass: TreePass,
        **unused: object,
    ) -> Tensor:
        rows = states.flatten(0, -2)
        heads = self._to_heads(self._norms[0](rows)).view(len(rows), -1, self._head_size)
        queries, keys, values = self._heads
        both, value = heads.split_with_sizes([queries + keys, values], 1)
        if self._head_norms:
            parts = zip(self._head_norms, both.split_with_sizes([queries, keys], 1), strict=True)
            both = torch.cat([norm(part) for norm, part in parts], 1)
        both = _rotated(both, _as_complex(*position_embeddings))
        query, key = both.split_with_sizes([queries, keys], 1)
        attended = tree_pass.attend(query, key, value, self._scale).flatten(1)
        rows = self._from_heads(attended).add_(rows)
        gated = _gate(self._widen(self._norms[1](rows)))
        return self._narrow(gated).add_(rows)


@lru_cache(maxsize=1)  # every layer of a pass is given the same two tensors
def _as_complex(cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    return torch.complex(cos[0, :, None, :half], sin[0, :, None, :half])


def _rotated(heads: Tensor, turn: Tensor) -> Tensor:
    pairs = torch.view_as_complex(heads.view(*heads.shape[:2], -1, 2))
    return torch.view_as_real(pairs * turn).flatten(2)


def _rms_norm(norm: Any, order: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """The square root of the width is moved into the constants, which saves two operations."""
    weight: Tensor = norm.weight.data if order is None else norm.weight.data[order]
    floor = torch.tensor((len(weight) * norm.variance_epsilon) ** 0.5)
    weight = weight * len(weight) ** 0.5

    def normed(rows: Tensor) -> Tensor:
        if rows.requires_grad:
            result: Tensor = _Norm.apply(rows, weight, floor)
            return result
        return rows.mul(weight).div_(_length(rows, floor))

    return normed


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
