"""The products of a low-rank adapter. `down` is `[rank, inputs]` and `up` is `[rank, outputs]`."""

from torch import Tensor

from rftkit.backends.embedded.native import library

WIDEST_VECTOR = 16


def add_low_rank(output: Tensor, rows: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Adds `narrow @ up` to `output`, and returns `narrow`, which is `rows @ down.T`."""
    if not _takes(rows, down, up, output):
        output.addmm_(narrow := rows.mm(down.T), up)
        return narrow
    (count, inputs), (rank, outputs) = rows.shape, up.shape
    narrow = rows.new_empty(count, rank)
    library.call("add_low_rank", count, inputs, outputs, rank, rows, down, up, narrow, output)
    return narrow


def correlate(narrow: Tensor, rows: Tensor) -> Tensor:
    """`narrow.T @ rows`"""
    if not _takes(rows):
        return narrow.T.mm(rows)
    (count, width), rank = rows.shape, narrow.shape[1]
    product = rows.new_empty(rank, width)
    library.call("correlate", count, width, rank, narrow.contiguous(), rows, product)
    return product


def _takes(*matrices: Tensor) -> bool:
    for matrix in matrices:
        count, width = matrix.shape
        if not count or width % WIDEST_VECTOR or not matrix.is_contiguous():
            return False
    return library.takes(matrices[0])
