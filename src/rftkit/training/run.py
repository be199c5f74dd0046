"""A run from start to end: its folder, its status, and what it starts and stops."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from rftkit.backends import Backend, LearnerSettings, create_backend
from rftkit.errors import RunError, UsageError
from rftkit.store import Store
from rftkit.tasks import load_tasks
from rftkit.training.concurrency import first_of
from rftkit.training.config import Config
from rftkit.training.config_file import ConfigSource, load_config
from rftkit.training.loop import Loop
from rftkit.training.progress import Progress
from rftkit.training.resume import identity, rewind
from rftkit.training.services import Agent, start_services
from rftkit.training.summary import Summary


async def train(
    config: ConfigSource,
    *,
    agent: Agent | None = None,
    backend: Any = None,
    run_dir: str | os.PathLike[str] | None = None,
) -> Summary:
    """Train, or go on with the run that `run_dir` holds.

    `config` is an `rft.toml`, its folder, or the same tables as a dict. `agent` is a decorated
    function to use instead of `agent.target`, and `backend` an `art.Backend` to use instead of the
    embedded one; it is closed when the run ends. A mistake in the set-up raises
    `rftkit.errors.UsageError`, and a run that cannot go on raises `rftkit.errors.RunError`.
    """
    config = load_config(config)
    folder = run_folder(config, run_dir)
    return await run(config, folder, backend_for(config, folder, backend), agent)


def run_folder(config: Config, given: str | os.PathLike[str] | None) -> Path:
    folder = config.root / "runs" / "default"
    here = Path.cwd()
    return Path(given or (folder.relative_to(here) if folder.is_relative_to(here) else folder))


def backend_for(config: Config, run_dir: Path, art_backend: Any = None) -> Backend:
    adapter = config.path(config.train.init_adapter)
    learner = config.train.model_dump(include=set(LearnerSettings.model_fields))
    settings = LearnerSettings.model_validate(learner | {"init_adapter": adapter and str(adapter)})
    return create_backend(config.model_source, config.backend, settings, run_dir, art_backend)


async def run(config: Config, run_dir: Path, backend: Backend, agent: Agent | None) -> Summary:
    with Store.open(run_dir) as store, Progress() as progress:
        if config.tasks.description and "status" not in store.run():
            await store.set_run(status="generating")
        tasks = await load_tasks(
            config.tasks, root=config.root, run_dir=run_dir, seed=config.train.seed
        )
        for warning in tasks.warnings:
            progress.warn(warning)
        policy_step = rewind(store, identity(config, tasks))
        if steps := len(store.steps()):
            progress.say(f"Going on with {run_dir} after step {steps}.")
        progress.say(
            f"Loading {config.model} for {len(tasks.train)} training and "
            f"{len(tasks.validation)} validation tasks."
        )
        async with _status_kept(store), start_services(config, store, backend, agent) as services:
            if services.policy.step != policy_step:
                raise UsageError(
                    f"{run_dir} has recorded {policy_step} updates, but the backend's weights "
                    f"have had {services.policy.step}. Restore its checkpoints, or start afresh "
                    "with a new run folder and a new backend."
                )
            await store.set_run(
                identity=identity(config, tasks), config=config.model_dump(mode="json")
            )
            await first_of(Loop(config, tasks, store, services, progress).run(), backend.watch())
        return Summary.of(store)


@asynccontextmanager
async def _status_kept(store: Store) -> AsyncIterator[None]:
    started = store.run().get("started_at") or time.time()
    await store.set_run(status="starting", error=None, started_at=started, ended_at=None)
    try:
        yield
    except (Exception, asyncio.CancelledError) as error:
        stopped = isinstance(error, asyncio.CancelledError)
        with suppress(RunError):  # a full disk must not hide the first error
            await store.set_run(
                status="stopped" if stopped else "failed",
                error=None if stopped else str(error) or repr(error),
                ended_at=time.time(),
            )
        raise
    await store.set_run(status="completed", ended_at=time.time())
