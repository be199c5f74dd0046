"""The fused layer in C: one call to sample, and one on each side of attention to learn.

Between the products of a small model, Python and torch's dispatch would leave all cores but one
waiting. The arithmetic is in native/layer.c.
"""

from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor, nn

from rftkit.backends.embedded.attention import TreePass
from rftkit.backends.embedded.fused import FusedLayer, turns_of
from rftkit.backends.embedded.lora import LoraLinear
from rftkit.backends.embedded.matmul import NativeMatmul
from rftkit.backends.embedded.native import library
from rftkit.backends.embedded.native.adapter import WIDEST_VECTOR
from rftkit.backends.embedded.native.attention import NativePlan


def compile_layers(model: nn.Module, rank: int) -> int:
    """Replace the fused layers whose products and attention are all in C already.

    Returns the width of a table that keeps their products, under an adapter of this rank.
    """
    # One for all calls: glibc would not reuse a freed one, and the heap would grow by each.
    scratch, width = torch.empty(0, dtype=torch.float32), 0
    for name, layer in list(model.named_modules()):
        if isinstance(layer, FusedLayer) and _is_native(layer):
            widths = (_frozen(p).weight.outputs + rank * len(p.names) for p in layer.projections)
            *columns, width = accumulate(widths, initial=width)
            model.set_submodule(name, CompiledLayer(_Bound(layer, scratch, columns)))
    return width


def _frozen(linear: LoraLinear) -> NativeMatmul:
    return cast(NativeMatmul, linear.frozen)


def _is_native(layer: FusedLayer) -> bool:
    return all(
        isinstance(frozen := linear.frozen, NativeMatmul)
        and frozen.weight.inputs % WIDEST_VECTOR == frozen.weight.outputs % WIDEST_VECTOR == 0
        for linear in layer.projections
    ) and NativePlan.takes(*(torch.empty(0, some, layer.head_size) for some in layer.heads))


class CompiledLayer(nn.Module):
    def __init__(self, bound: "_Bound") -> None:
        super().__init__()
        self._bound = bound

    def forward(
        self,
        states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        tree_pass: TreePass,
        **unused: object,
    ) -> Tensor:
        bound = self._bound = self._bound.current()
        layer, places = bound.layer, tree_pass.places.record if tree_pass.places else None
        rows, turns = states.flatten(0, -2).contiguous(), turns_of(*position_embeddings)
        if handed := tree_pass.hand_over(layer.heads[0] // layer.heads[1]):
            (plan, cache), result = handed, torch.empty_like(rows)
            bound.call(
                "run_layer", rows, turns, tree_pass.slots, *plan.tables, *cache, result, places
            )
            return result
        query, key, value = _Open.apply(bound, places, rows, turns, *bound.adapters[:2])
        attended = tree_pass.attend(query, key, value, layer.scale).contiguous()
        closed: Tensor = _Close.apply(bound, places, rows, attended, *bound.adapters[2:])
        return closed


class _Bound:
    """layer.c's `Layer`, with the adapter that is selected now. It keeps alive what C points to."""

    def __init__(self, layer: FusedLayer, scratch: Tensor, columns: list[int]) -> None:
        self.layer, self.scratch, self._columns = layer, scratch, columns
        self._selected = layer.projections[0].adapter
        self.adapters = [part for linear in layer.projections for part in linear.adapter]
        scale = library.scalar(layer.scale)
        fields: list[Tensor | int | None] = [layer.head_size, *layer.heads[:2], scale]
        for norm in (*layer.norms, *(layer.head_norms or (None, None))):
            fields += (norm.weight, norm.floor) if norm else (None, None)
        for linear, column in zip(layer.projections, columns, strict=True):
            frozen, (down, up) = _frozen(linear), linear.adapter or (None, None)
            rank = 0 if up is None else len(up)
            fields += frozen.weight.inputs, frozen.weight.outputs, rank, column
            fields += frozen.weight.packed, frozen.transposed.packed, frozen.bias, down, up
        self._record = library.record(*fields)
        self.opening, self.closing, self._working = (
            library.call(f"{use}_floats", self._record) for use in ("opening", "closing", "scratch")
        )

    def current(self) -> "_Bound":
        # An adapter is selected for all projections at once.
        if self.layer.projections[0].adapter is self._selected:
            return self
        return _Bound(self.layer, self.scratch, self._columns)

    def call(self, kernel: str, rows: Tensor, *others: library.Argument) -> None:
        count = rows.shape[0]
        if self.scratch.numel() < count * self._working:
            self.scratch.resize_(count * self._working)
        library.call(kernel, count, self._record, self.scratch, rows, *others)


class _Open(torch.autograd.Function):
    """From a layer's input to its queries, keys and values."""

    @staticmethod
    def forward(
        ctx: Any,
        bound: _Bound,
        places: library.Record | None,
        rows: Tensor,
        turns: Tensor,
        *adapter: Tensor,
    ) -> tuple[Tensor, ...]:
        count, layer = len(rows), bound.layer
        kept = rows.new_empty(count, bound.opening)
        heads = tuple(rows.new_empty(count, some, layer.head_size) for some in layer.heads)
        bound.call("open_layer", rows, kept, turns, *heads, None, places)
        ctx.bound = bound
        ctx.save_for_backward(rows, kept, turns)
        return heads

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, kept, turns = ctx.saved_tensors
        of_rows, *of_adapter = map(torch.empty_like, (rows, *ctx.bound.adapters[:2]))
        given = rows, kept, turns, *(each.contiguous() for each in gradients)
        ctx.bound.call("open_layer_backward", *given, of_rows, library.record(*of_adapter))
        return None, None, of_rows, None, *of_adapter


class _Close(torch.autograd.Function):
    """From a layer's input and what it attended to, to its output."""

    @staticmethod
    def forward(
        ctx: Any,
        bound: _Bound,
        places: library.Record | None,
        rows: Tensor,
        attended: Tensor,
        *adapters: Tensor,
    ) -> Tensor:
        kept, result = rows.new_empty(len(rows), bound.closing), torch.empty_like(rows)
        bound.call("close_layer", rows, kept, attended, result, places)
        ctx.bound = bound
        ctx.save_for_backward(kept, attended)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (kept, attended), of_result = ctx.saved_tensors, gradients[0].contiguous()
        like = of_result, attended, *ctx.bound.adapters[2:]
        of_rows, of_attended, *of_adapters = map(torch.empty_like, like)
        results = of_rows, of_attended, library.record(*of_adapters)
        ctx.bound.call("close_layer_backward", of_result, kept, attended, *results)
        return None, None, of_rows, of_attended, *of_adapters
