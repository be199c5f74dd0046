"""Loads the C kernels, and calls them."""

import ctypes
import logging
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rftkit.backends.embedded.cpu import compiler

logger = logging.getLogger(__name__)

Struct = ctypes.Array[ctypes.c_void_p]
Argument = Tensor | int | Struct | None


def supports(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and compiled() is not None


def call(name: str, *arguments: Argument) -> int:
    """Run a kernel on torch's threads. It checks nothing: tensors must be contiguous, unless
    strides are passed, and as large as the numbers say.
    """
    kernel = getattr(compiled(), name)
    # A pointer and a long are passed alike, which spares a list of types for each kernel.
    kernel.argtypes = kernel.argtypes or [ctypes.c_void_p] * (1 + len(arguments))
    result: int = kernel(torch.get_num_threads(), *_words(arguments))
    return result


def struct(*fields: Tensor | int | None) -> Struct:
    """A C struct of pointers and longs. It does not keep its tensors alive."""
    return (ctypes.c_void_p * len(fields))(*_words(fields))


@cache
def scalar(value: float) -> Tensor:
    """A float to pass by its address, which the cache keeps valid."""
    return torch.tensor(value, dtype=torch.float32)


def _words(values: Iterable[object]) -> list[Any]:
    return [value.data_ptr() if isinstance(value, Tensor) else value for value in values]


@cache
def compiled() -> ctypes.CDLL | None:
    # Elsewhere a second copy of OpenMP would end the process.
    if sys.platform != "linux":
        return None
    try:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            Path(file.name).write_bytes(compiler.shared_library())
            return ctypes.CDLL(file.name)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        logger.warning(
            "The CPU kernels could not be compiled, so steps will take longer. "
            "Install gcc, or name a compiler in CC. The cause: %s",
            str(error),
        )
        return None
