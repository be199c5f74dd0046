"""Loads a config's tasks: from its files, from a writer, or from transcripts to replay."""

import asyncio
from pathlib import Path

from rftkit.config.schema import Config
from rftkit.errors import UsageError
from rftkit.tasks import TaskSet, load_tasks
from rftkit.transcripts.replay_tasks import load_replay_tasks


async def tasks_of(config: Config, run_dir: Path, seed: int) -> TaskSet:
    """What cannot be read again with the same result is kept in `run_dir`, under `tasks`."""
    tasks = await _load(config, run_dir, seed)
    _check_columns(config.agent.columns or [], tasks)
    return tasks


def _check_columns(names: list[str], tasks: TaskSet) -> None:
    every = [*tasks.train, *tasks.validation, *tasks.test]
    for name in names:
        if not any(name in task.row for task in every):
            known = ", ".join(map(repr, every[-1].row))
            raise UsageError(
                f"agent.columns names {name!r}, which no task has. Choose from {known}."
            )


async def _load(config: Config, run_dir: Path, seed: int) -> TaskSet:
    if not config.tasks.transcripts:
        return await load_tasks(config.tasks, root=config.root, run_dir=run_dir, seed=seed)
    least = config.min_reward(config.tasks)
    has_judge = config.judge is not None
    return await asyncio.to_thread(
        load_replay_tasks, config.tasks, config.root, run_dir, seed, least, has_judge
    )
