"""Multiplication by a frozen weight, with whichever kernel is faster on this machine."""

import time
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor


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


def fastest_kernel(device: torch.device, dtype: torch.dtype) -> Kernel:
    """Packing doubles the weights' memory, so it has to win clearly."""
    if device.type != "cpu":
        return DenseMatmul
    weight, rows = torch.ones(1536, 576, dtype=dtype), torch.ones(32, 576, dtype=dtype)
    threads = torch.get_num_threads()
    # With one thread, other work on the machine cannot decide the race.
    torch.set_num_threads(1)
    try:
        packed = _best_time(PackedMatmul(weight, None), rows)
        dense = _best_time(DenseMatmul(weight, None), rows)
    except (AttributeError, RuntimeError):  # this build of torch has no oneDNN for the type
        return DenseMatmul
    finally:
        torch.set_num_threads(threads)
    return PackedMatmul if packed < 0.85 * dense else DenseMatmul


def _best_time(matmul: Matmul, rows: Tensor) -> float:
    times = []
    for _ in range(20):
        start = time.perf_counter()
        matmul.forward(rows)
        times.append(time.perf_counter() - start)
    return min(times)
