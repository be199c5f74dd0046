"""Loads a run's tasks, and gives them their ids, their two splits and their fingerprint."""

import asyncio
import gc
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rftkit.files import private_folder
from rftkit.records import Task
from rftkit.tasks.generation.generate import GeneratedFiles, generate_tasks
from rftkit.tasks.rows import Rows
from rftkit.tasks.settings import TaskSettings
from rftkit.tasks.sources import read_rows
from rftkit.tasks.splits import digest_of, hold_out, overlap_warnings


@dataclass(frozen=True, slots=True)
class TaskSet:
    """A run's training and validation tasks, with what the user should know about their files.

    `problems` are those of the `warnings` that would stop learning. `fingerprint` changes with
    the rows, their order or their split, but not with a file's format. The `test` tasks, which only
    the gate runs, may change at any time.
    """

    train: list[Task]
    validation: list[Task]
    warnings: list[str]
    problems: list[str]
    fingerprint: str
    prompt_column: str = "prompt"
    test: list[Task] = field(default_factory=list)


async def load_tasks(settings: TaskSettings, *, root: Path, run_dir: Path, seed: int) -> TaskSet:
    """Read the tasks, first generating them in `run_dir` if no file was given."""
    generated = None
    if not settings.train:
        private_folder(run_dir / "tasks")  # They may quote what an MCP server's tools returned.
        generated = await generate_tasks(
            settings, run_dir.absolute() / "tasks", seed=seed, root=root
        )
    # Rows hold no cycles, and each garbage collection would walk all of those read so far.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return await asyncio.to_thread(_load, settings, generated, root, seed)
    finally:
        if was_enabled:
            gc.enable()


def _load(
    settings: TaskSettings, generated: GeneratedFiles | None, root: Path, seed: int
) -> TaskSet:
    read = partial(
        read_rows, root=root, prompt_column=settings.prompt_column, encoding=settings.encoding
    )
    sources = [read_rows(generated.train) if generated else read(str(settings.train))]
    if settings.validation:
        sources.append(read(settings.validation, split="validation"))
    elif generated and generated.validation:
        sources.append(read_rows(generated.validation))
    rows, column = sources[0].rows, sources[0].prompt_column
    warnings = [warning for source in sources for warning in source.warnings]
    for other in sources[1:]:
        warnings += overlap_warnings(rows, other.rows, column)
    if settings.test:
        # To measure on the test tasks, `eval` is given their file as the validation's too.
        others = sources[:1] if settings.test == settings.validation else sources
        seen = [row for source in others for row in source.rows]
        sources.append(read(settings.test, split="test"))
        warnings += sources[-1].warnings + overlap_warnings(seen, sources[-1].rows, column, "test")
    if generated:
        warnings = generated.warnings + warnings
        # The files are the user's to edit, so they win over the record of what was generated.
        system_prompt = str(rows[0].get("system_prompt", generated.system_prompt))
        for row in (row for source in sources for row in source.rows):
            row.setdefault("system_prompt", system_prompt)

    problems = [problem for source in sources for problem in source.problems]
    test = with_ids([sources.pop()]) if settings.test else []
    tasks = with_ids(sources)
    train, validation = tasks[: len(rows)], tasks[len(rows) :]
    if settings.validation_fraction and not generated:
        train, validation = _split(train, column, settings.validation_fraction, seed, "validation")
    if settings.test_fraction:
        # It is a share of all the tasks, as the validation's is.
        share = min(1, settings.test_fraction * len(tasks if generated else rows) / len(train))
        train, test = _split(train, column, share, seed, "test")
    fingerprint = digest_of([column, len(train), [task.id for task in train + validation]])
    return TaskSet(train, validation, warnings, problems, fingerprint, column, test)


def _split(
    tasks: list[Task], column: str, fraction: float, seed: int, split: str
) -> tuple[list[Task], list[Task]]:
    """The tasks that are left to train on, and those that are held out."""
    held = hold_out([task.row for task in tasks], column, fraction, seed, split)
    kept = [task for index, task in enumerate(tasks) if index not in held]
    return kept, [tasks[index] for index in sorted(held)]


def with_ids(sources: list[Rows]) -> list[Task]:
    """Name each task after its content, so that its id survives edits to the other rows."""
    copies: dict[str, int] = {}
    tasks = []
    for each in sources:
        for row, place in zip(each.rows, each.places, strict=True):
            name = digest_of(row)
            copy = copies[name] = copies.get(name, 0) + 1
            tasks.append(Task(name if copy == 1 else f"{name}-{copy}", row, each.source, place))
    return tasks
