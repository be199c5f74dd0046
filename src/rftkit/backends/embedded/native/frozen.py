"""Float32 products with a weight that is stored in bfloat16."""

import torch
from torch import Tensor

from rftkit.backends.embedded.native import library

_WIDEST_PANEL = 64


class Frozen:
    """Keeps the upper 16 bits of each number in `weight`, which is `[outputs, inputs]`."""

    def __init__(self, weight: Tensor) -> None:
        if not library.takes(weight):
            raise NotImplementedError("This needs the C kernels, and float32 on a CPU.")
        self.outputs, self.inputs = weight.shape
        padded = self.outputs + -self.outputs % _WIDEST_PANEL
        self.packed = torch.zeros(padded, self.inputs, dtype=torch.bfloat16)
        library.call(
            "pack_frozen", self.inputs, self.outputs, *weight.stride(), weight, self.packed
        )

    def multiply(self, rows: Tensor) -> Tensor:
        """`rows @ weight.T`"""
        count, inputs = rows.shape
        if inputs != self.inputs or rows.dtype != torch.float32:
            raise ValueError(f"Expected float32 rows of {self.inputs}, not {rows.dtype} {inputs}.")
        product = rows.new_empty(count, self.outputs)
        sizes = count, inputs, self.outputs
        library.call("multiply_frozen", *sizes, rows.contiguous(), self.packed, product, None)
        return product
