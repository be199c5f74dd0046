"""A run from start to end: its folder, its status, and what it starts and stops."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from rftkit.backends import Backend
from rftkit.concurrency import first_of
from rftkit.config.loading import ConfigSource, load_config, run_folder
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import RunError, UsageError
from rftkit.keys import without_url_secrets
from rftkit.migration import migrate
from rftkit.rollouts.agent_identity import agent_identity
from rftkit.rollouts.agent_outputs import written_in_a_rollout
from rftkit.rollouts.backend_setup import (
    backend_for,
    require_overlap,
    require_supervised,
    sampling_warnings,
)
from rftkit.rollouts.services import Agent, start_services
from rftkit.rollouts.task_loading import tasks_of
from rftkit.store import Store
from rftkit.store.run_status import ENDED, last_active
from rftkit.tasks import TaskSet
from rftkit.training.idempotent_update import IdempotentBackend
from rftkit.training.loop import Loop
from rftkit.training.mirror.sync import mirrored, restore
from rftkit.training.reporting.summary import Summary
from rftkit.training.reporting.trackers import require_trackers
from rftkit.training.resume import identity, rewind, run_prompts
from rftkit.training.status import set_status
from rftkit.training.steering import steering_notices
from rftkit.training.validation_sample import validation_sample
from rftkit.training.warm_start import WarmStart
from rftkit.transcripts.replay_tasks import forget_replay_tasks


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
    `[backend]` table; it is closed when the run ends. A mistake in the set-up raises
    `rftkit.errors.UsageError`, and a run that cannot go on raises `rftkit.errors.RunError`.
    """
    config = load_config(config)
    folder = run_folder(config, run_dir)
    driver = backend_for(config, folder, backend)
    return await run(config, folder, driver, agent)


async def run(config: Config, run_dir: Path, backend: Backend, agent: Agent | None) -> Summary:
    """Opens or resumes the run, starts its services, and runs the loop to its end."""
    run_dir = run_dir.resolve()
    require_overlap(config, backend)
    require_supervised(config, backend)
    await require_trackers(config, run_dir)
    url = config.run.mirror
    restored = url and await restore(url, run_dir)
    with Store.open(run_dir) as store, Progress() as progress:
        if restored:
            progress.say(f"Restored {run_dir} from {url}.")
        _refuse_a_recording(store)
        if store.run().get("status") not in (None, *ENDED):
            await store.set_run(status="killed")  # or our lock would make its last status look live
        tasks = await _tasks(config, store)
        for warning in (
            *tasks.warnings,
            *sampling_warnings(config, backend.capabilities),
            *steering_notices(config, backend.capabilities),
        ):
            progress.warn(warning)
        await migrate(store)
        backend = IdempotentBackend(backend, store, rewind(store, config, tasks), progress)
        warm_start = await WarmStart.due(config, tasks, store, progress)
        _announce(config, tasks, store, backend, progress)
        prompts, requests = run_prompts(store, config)
        agent_id = agent_identity(config, agent, written_in_a_rollout(run_dir))
        async with (
            mirrored(url, store, progress.warn) if url else nullcontext() as mirror,
            _status_kept(store),
            start_services(config, store, backend, agent, requests) as services,
        ):
            await store.set_run(
                identity=identity(config, tasks),
                config=_as_stored(config.model_dump(mode="json")),
                prompt_format=prompts,
                chat_format=services.chat_format,
            )
            validated = await validation_sample(tasks.validation, config, store, progress.say)
            loop = Loop(
                config, tasks, validated, store, services, progress, mirror, warm_start, agent_id
            )
            # Agents would go on retrying reports that cannot be stored, and hide why.
            await first_of(loop.run(), backend.watch(), store.watch())
        return Summary.of(store)


def _refuse_a_recording(store: Store) -> None:
    first = next(store.rollouts(), None)
    if first and first.slot is None:
        raise UsageError(
            f"{store.run_dir} holds calls that `rftkit serve` recorded, and is no place for a "
            "training run. Choose another --run-dir."
        )


async def _tasks(config: Config, store: Store) -> TaskSet:
    # A mistake in the config must not change the status of a run that has begun.
    generating = config.tasks.description and "started_at" not in store.run()
    async with _failure_kept(store) if generating else nullcontext():
        if generating:
            await set_status(store, "generating", error=None)
        if "identity" not in store.run():
            forget_replay_tasks(store.run_dir)
        tasks = await tasks_of(config, store.run_dir, config.train.seed)
    if not tasks.train:
        raise UsageError(
            f"{store.run_dir} has no turn left to replay: its calls have been deleted or rated "
            "low, or the rest are prose and it has no [judge]. Start a new run with --run-dir."
        )
    return tasks


def _as_stored(value: Any) -> Any:
    """A config without the secrets in its URLs, since a run's folder is shared and mirrored."""
    if isinstance(value, dict):
        return {k: v if k == "model_options" else _as_stored(v) for k, v in value.items()}
    if isinstance(value, list):
        return list(map(_as_stored, value))
    return without_url_secrets(value) if isinstance(value, str) else value


def _announce(
    config: Config, tasks: TaskSet, store: Store, backend: Backend, progress: Progress
) -> None:
    if steps := len(store.steps()):
        progress.say(f"Going on with {store.run_dir} after step {steps}.")
        if not backend.capabilities.restores_optimizer:
            progress.warn(
                "This backend keeps its own checkpoints. Unless they hold the optimiser's state, "
                "the optimiser starts afresh."
            )
    progress.say(
        f"Loading {config.model} for {len(tasks.train)} training and "
        f"{len(tasks.validation)} validation tasks."
    )


@asynccontextmanager
async def _status_kept(store: Store) -> AsyncIterator[None]:
    record = store.run()
    generated = record.get("entered_at", {}).get("generating")
    started = record.get("started_at") or generated or time.time()
    paused = record.get("paused_seconds", 0)
    if record.get("started_at") or record.get("ended_at"):
        paused += max(0, time.time() - max(started, last_active(store, record)))
    async with _failure_kept(store):
        await set_status(
            store,
            "starting",
            error=None,
            stop_reason=None,
            started_at=started,
            ended_at=None,
            paused_seconds=paused,
        )
        yield
    await set_status(store, "completed", ended_at=time.time())


@asynccontextmanager
async def _failure_kept(store: Store) -> AsyncIterator[None]:
    try:
        yield
    except (Exception, asyncio.CancelledError) as error:
        stopped = isinstance(error, asyncio.CancelledError)
        with suppress(RunError):  # a full disk must not hide the first error
            await set_status(
                store,
                "stopped" if stopped else "failed",
                error=None if stopped else without_url_secrets(str(error) or repr(error)),
                ended_at=time.time(),
            )
        raise
