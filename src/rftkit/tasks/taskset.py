"""A run's tasks: their ids, their two splits and their fingerprint."""

import asyncio
import hashlib
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import orjson

from rftkit.errors import UsageError
from rftkit.store import Json, Task
from rftkit.tasks.settings import TaskSettings
from rftkit.tasks.sources import read_rows


@dataclass(frozen=True, slots=True)
class TaskSet:
    """`fingerprint` changes with the rows, their order or their split, not with a file's form."""

    train: list[Task]
    validation: list[Task]
    warnings: list[str]
    fingerprint: str
    system_prompt: str | None = None


async def load_tasks(settings: TaskSettings, *, root: Path, run_dir: Path, seed: int) -> TaskSet:
    """Read the tasks, first writing them to `run_dir` if only a description was given."""
    return await asyncio.to_thread(_load, settings, root, seed)


def _load(settings: TaskSettings, root: Path, seed: int) -> TaskSet:
    assert settings.train
    column = settings.prompt_column
    read = read_rows(settings.train, root=root, prompt_column=column)
    train, warnings = read.rows, read.warnings
    validation: list[Json] = []
    if settings.validation:
        held = read_rows(settings.validation, root=root, prompt_column=column, split="validation")
        validation = held.rows
        warnings = [*warnings, *held.warnings, *_overlap(train, validation, read.prompt_column)]
    elif settings.validation_fraction:
        train, validation = split(train, read.prompt_column, settings.validation_fraction, seed)

    tasks = _tasks(train + validation)
    identity = " ".join([read.prompt_column, str(len(train)), *(task.id for task in tasks)])
    return TaskSet(tasks[: len(train)], tasks[len(train) :], warnings, _digest(identity))


def split(
    rows: list[Json], column: str, fraction: float, seed: int
) -> tuple[list[Json], list[Json]]:
    """Hold out about `fraction` of the rows, keeping copies of a task on the same side."""
    keys = _task_keys(rows, column)
    sizes = Counter(keys)
    if len(sizes) < 2:
        raise UsageError(
            "`tasks.validation_fraction` needs at least two different tasks. Add tasks or "
            "remove the setting."
        )
    wanted, held = max(1, round(len(rows) * fraction)), set()
    for key in random.Random(seed).sample(list(sizes), min(wanted, len(sizes) - 1)):
        held.add(key)
        if (wanted := wanted - sizes[key]) <= 0:
            break
    return (
        [row for row, key in zip(rows, keys, strict=True) if key not in held],
        [row for row, key in zip(rows, keys, strict=True) if key in held],
    )


def _overlap(train: list[Json], validation: list[Json], column: str) -> list[str]:
    keys = _task_keys(train + validation, column)
    seen = set(keys[: len(train)])
    shared = [row for row, key in zip(validation, keys[len(train) :], strict=True) if key in seen]
    if not shared:
        return []
    return [
        f"The splits overlap: {len(shared):,} of {len(validation):,} validation tasks are also "
        f"training tasks, such as {str(shared[0].get(column))[:80]!r}. Validation will look "
        "better than the model is. Remove them from one file."
    ]


def _task_keys(rows: list[Json], column: str) -> list[bytes]:
    """What makes two rows the same task: the prompt, unless it is a fixed instruction."""
    prompts = [_canonical(row.get(column)) for row in rows]
    whole = [_canonical(row) for row in rows]
    return prompts if len(set(prompts)) > len(set(whole)) / 4 and len(set(prompts)) > 1 else whole


def _tasks(rows: list[Json]) -> list[Task]:
    """Name each task after its content, so that its id survives edits to the other rows."""
    copies: dict[str, int] = {}
    tasks = []
    for row in rows:
        name = _digest(row)
        copy = copies[name] = copies.get(name, 0) + 1
        tasks.append(Task(name if copy == 1 else f"{name}-{copy}", row))
    return tasks


def _canonical(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def _digest(value: object) -> str:
    return hashlib.blake2b(_canonical(value), digest_size=8).hexdigest()
