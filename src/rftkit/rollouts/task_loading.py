"""Loads a config's tasks: from its files, from a writer, or from transcripts to replay."""

import asyncio
from pathlib import Path

from rftkit.config.schema import Config
from rftkit.tasks import TaskSet, load_tasks
from rftkit.transcripts.replay_tasks import load_replay_tasks


async def tasks_of(config: Config, run_dir: Path, seed: int) -> TaskSet:
    """What cannot be read again with the same result is kept in `run_dir`, under `tasks`."""
    if not config.tasks.transcripts:
        return await load_tasks(config.tasks, root=config.root, run_dir=run_dir, seed=seed)
    threshold = config.eval.success_threshold
    return await asyncio.to_thread(
        load_replay_tasks, config.tasks, config.root, run_dir, seed, threshold
    )
