"""Multiplication by a frozen weight, with whichever kernel is faster on this machine."""

import math
import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from rftkit.backends.embedded.native.frozen import Frozen

_SMALL_WEIGHT = 128 * 128


class Matmul(Protocol):
    def forward(self, rows: Tensor) -> Tensor:
        """`rows @ weight.T + bias`"""

    def backward(self, gradient: Tensor) -> Tensor:
        """`gradient @ weight`"""


Kernel = Callable[[Tensor, Tensor | None], Matmul]


class DenseMatmul:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def forward(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.linear(rows, self._weight, self._bias)

    def backward(self, gradient: Tensor) -> Tensor:
        return gradient @ self._weight


class PackedMatmul:
    """Uses oneDNN, with a second copy of the weight in the layout that it reads fastest."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        pack = torch.ops.mkldnn._reorder_linear_weight
        self._multiply: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise.default
        self._weight, self._bias = pack(weight.contiguous(), 64), bias
        # Transposed, the original is already in a good order, and packing it gains nothing.
        self._transposed = weight.T

    def forward(self, rows: Tensor) -> Tensor:
        return self._multiply(rows, self._weight, self._bias, "none", [], "")

    def backward(self, gradient: Tensor) -> Tensor:
        return self._multiply(gradient, self._transposed, None, "none", [], "")


class CompactMatmul:
    """Uses FBGEMM, which reads 16-bit weights and widens them to compute in float32.

    Most models are published in 16 bits, so this loses nothing, and sampling waits less for memory.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        pack = torch.ops.quantized.linear_prepack_fp16
        self._multiply: Callable[..., Tensor] = torch.ops.quantized.linear_dynamic_fp16
        self._weight, self._transposed = pack(weight, bias), pack(weight.T, None)

    @staticmethod
    def holds(weight: Tensor) -> bool:
        """Whether 16 bits change this weight by less than float32's own rounding."""
        return bool(torch.dist(weight.half(), weight) <= 2**-25 * weight.norm())

    def forward(self, rows: Tensor) -> Tensor:
        return self._multiply(rows, self._weight)

    def backward(self, gradient: Tensor) -> Tensor:
        return self._multiply(gradient, self._transposed)


class NativeMatmul:
    """Uses our C kernel, which reads bfloat16 weights and widens them to compute in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.transposed, self.bias = Frozen(weight), Frozen(weight.T), bias

    @staticmethod
    def holds(weight: Tensor) -> bool:
        return torch.equal(weight.bfloat16().float(), weight)

    def forward(self, rows: Tensor) -> Tensor:
        output = self.weight.multiply(rows)
        return output if self.bias is None else output.add_(self.bias)

    def backward(self, gradient: Tensor) -> Tensor:
        return self.transposed.multiply(gradient)


def fastest_kernel(device: torch.device, dtype: torch.dtype, fused: bool = False) -> Kernel:
    if device.type != "cpu":
        return DenseMatmul
    kernels: list[Kernel] = [DenseMatmul, PackedMatmul, CompactMatmul, NativeMatmul]
    dense, packed, compact, native = _race(kernels, dtype)
    # Packing doubles the weights' memory, so it has to win clearly.
    wide = PackedMatmul if packed < 0.85 * dense else DenseMatmul
    # The race's weight stays in the processor's cache, which hides what compactness gains.
    slowest = 1.5 * min(dense, packed)
    # With ours, `fused` layers run wholly in C, which makes up for somewhat slower products.
    prefer_native = native <= min(slowest, compact * (1.3 if fused else 1))

    def kernel(weight: Tensor, bias: Tensor | None) -> Matmul:
        if prefer_native and NativeMatmul.holds(weight):
            return NativeMatmul(weight, bias)
        if compact <= slowest and CompactMatmul.holds(weight):
            return CompactMatmul(weight, bias)
        # The race says little about so small a weight, and a close one would change its rounding.
        return (wide if weight.numel() > _SMALL_WEIGHT else DenseMatmul)(weight, bias)

    return kernel


def _race(kernels: list[Kernel], dtype: torch.dtype) -> list[float]:
    """Each one's best time, or infinity if this build of torch lacks it for the type."""
    weight, rows = torch.ones(1536, 576, dtype=dtype), torch.ones(32, 576, dtype=dtype)
    threads, times = torch.get_num_threads(), [math.inf] * len(kernels)
    # With one thread, other work on the machine cannot decide the race.
    torch.set_num_threads(1)
    runners = {}
    for index, kernel in enumerate(kernels):
        with suppress(AttributeError, RuntimeError):
            multiply = partial(kernel(weight, None).forward, rows)
            multiply()  # some refuse only once they are called
            runners[index] = multiply
    # They take turns, so that a slow moment holds up all of them and not just one.
    for _ in range(20):
        for index, multiply in runners.items():
            times[index] = min(times[index], timeit.timeit(multiply, number=1))
    torch.set_num_threads(threads)
    return times
