"""The products of the sampler's forward pass, kept so that the learner need not repeat them.

A batch that was sampled under the weights being trained has been through every projection once
already, and that is a third of a step's arithmetic. The copying is in native/projection.c.
"""

import numpy as np
import torch
from torch import Tensor

from rftkit.backends.embedded.blocks import Slots
from rftkit.backends.embedded.native import library

NOWHERE = -1


class Places:
    """projection.c's `Places`: the row of the table, or `NOWHERE`, for each token of a pass."""

    def __init__(self, table: Tensor, rows: Slots, reading: bool) -> None:
        self.rows = torch.from_numpy(rows)
        self.record = library.record(int(reading), table.shape[1], table, self.rows)


class KeptProducts:
    """A table with rows for the `capacity` slots that were computed last."""

    def __init__(self, slots: int, capacity: int, width: int) -> None:
        self._table = torch.empty(capacity, width, dtype=torch.float32)
        # Tokens are numbered as they are written, and the table is a ring of the latest.
        self._numbers = np.full(slots, NOWHERE)
        self._written = 0

    def clear(self) -> None:
        """Start again at the first row, so that small batches leave the others' memory unused."""
        self._numbers[:], self._written = NOWHERE, 0

    def to_write(self, slots: Slots) -> Places:
        """For the pass that computes these slots."""
        self._numbers[slots] = np.arange(self._written, self._written + len(slots))
        self._written += len(slots)
        return Places(self._table, self._rows_of(slots), reading=False)

    def to_read(self, slots: Slots) -> Places:
        """For a pass over the tokens of these slots, of which some may be `NOWHERE`."""
        return Places(self._table, self._rows_of(slots), reading=True)

    def _rows_of(self, slots: Slots) -> Slots:
        numbers, capacity = self._numbers[slots], len(self._table)
        kept = (slots != NOWHERE) & (numbers >= max(0, self._written - capacity))
        return np.where(kept, numbers % capacity, NOWHERE)
