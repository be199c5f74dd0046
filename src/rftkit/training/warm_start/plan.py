"""Each batch of a warm start, and its learning rate. Both follow from the config and a count."""

import math
import random
from itertools import batched, chain
from typing import NamedTuple

from rftkit.config.schema import WarmStartSettings

# A step ends in a checkpoint, so this is the most work that a crash can cost.
_BATCHES_PER_STEP = 25
_USUAL_BATCH, _FEWEST_BATCHES = 8, 100
_WARMUP_SHARE = 0.05


class PlannedBatch(NamedTuple):
    transcripts: tuple[int, ...]
    learning_rate: float


def plan_steps(count: int, settings: WarmStartSettings, seed: int) -> list[list[PlannedBatch]]:
    """The steps for `count` transcripts. The rate warms up, and then falls in a line."""
    # A few dozen transcripts would otherwise get too few updates to be learned.
    size = settings.batch_size or min(_USUAL_BATCH, count * settings.epochs // _FEWEST_BATCHES) or 1
    orders = (
        random.Random(f"{seed}/warm start/{epoch}").sample(range(count), count)
        for epoch in range(settings.epochs)
    )
    batches = list(batched(chain.from_iterable(orders), size))
    total, warmup = len(batches), math.ceil(len(batches) * _WARMUP_SHARE)
    planned = [
        PlannedBatch(batch, settings.learning_rate * min((n + 1) / warmup, 1 - n / total))
        for n, batch in enumerate(batches)
    ]
    steps = math.ceil(total / _BATCHES_PER_STEP)
    return [planned[total * n // steps : total * (n + 1) // steps] for n in range(steps)]
