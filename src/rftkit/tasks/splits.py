"""Keeps validation tasks apart from training tasks."""

import hashlib
import random
from collections import Counter
from collections.abc import Hashable, Sequence

import orjson

from rftkit.errors import UsageError
from rftkit.records import Json


def hold_out(
    rows: list[Json], column: str, fraction: float, seed: int, split: str = "validation"
) -> set[int]:
    """The indexes of about `fraction` of the rows, with all copies of a task on the same side."""
    keys = _task_keys(rows, column)
    sizes = Counter(keys)
    if len(sizes) < 2:
        raise UsageError(
            f"`tasks.{split}_fraction` needs at least two different tasks. Add tasks or "
            "remove the setting."
        )
    wanted, held = max(1, round(len(rows) * fraction)), set()
    for key in random.Random(seed).sample(list(sizes), min(wanted, len(sizes) - 1)):
        held.add(key)
        if (wanted := wanted - sizes[key]) <= 0:
            break
    return {index for index, key in enumerate(keys) if key in held}


def overlap_warnings(
    train: list[Json], validation: list[Json], column: str, split: str = "validation"
) -> list[str]:
    keys = _task_keys(train + validation, column)
    seen = set(keys[: len(train)])
    shared = [row for row, key in zip(validation, keys[len(train) :], strict=True) if key in seen]
    if not shared:
        return []
    others, effect = "training", "Validation will look better than the model is."
    if split == "test":
        others, effect = "training or validation", "The gate does not count them."
    return [
        f"The splits overlap: {len(shared):,} of {len(validation):,} {split} tasks are also "
        f"{others} tasks, such as {str(shared[0].get(column))[:80]!r}. {effect} Remove them "
        "from one file."
    ]


def _task_keys(rows: list[Json], column: str) -> list[bytes]:
    """What makes two rows the same task: the prompt, unless a few prompts serve many rows."""
    prompts = [canonical_json(row.get(column)) for row in rows]
    return prompts if are_varied(prompts) else list(map(canonical_json, rows))


def are_varied(prompts: Sequence[Hashable]) -> bool:
    """Whether a prompt tells its task from the others."""
    return len(set(prompts)) > max(1, len(prompts) / 10)


def canonical_json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def digest_of(value: object) -> str:
    """A short name for some JSON, whatever the order of its keys."""
    return hashlib.blake2b(canonical_json(value), digest_size=8).hexdigest()
