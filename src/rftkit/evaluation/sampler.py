"""Runs held-out tasks under a run's models and a baseline, in a scratch folder."""

import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rftkit.backends import Backend
from rftkit.backends.kinds import KINDS
from rftkit.backends.remote import RemoteRecord
from rftkit.concurrency import first_of
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.checkpoint_snapshot import CheckpointSnapshot, checkpoint_snapshot
from rftkit.evaluation.gate_reports import BASELINE_STEP, POLICY_STEP
from rftkit.evaluation.validation import Samples, Validator
from rftkit.records import FailedRollout, Json, Policy, Task
from rftkit.rewards.judge.judge import Judge
from rftkit.rollouts.failures import explained, failure_alarms
from rftkit.rollouts.services import Agent, Services, judge_for, start_services
from rftkit.rollouts.task_loading import tasks_of
from rftkit.runtime.options import RequestOptions
from rftkit.store import Store
from rftkit.tasks.replay import is_replay

if TYPE_CHECKING:
    from rftkit.rollouts.outside import OutsideModel


@dataclass(frozen=True)
class Sampled:
    """One model's rollouts on the validation tasks."""

    name: str
    source: str
    samples: Samples
    failures: list[FailedRollout]


@asynccontextmanager
async def prepared(
    config: Config,
    run_dir: Path | None,
    step: str,
    split: str,
    limit: int | None,
    agent: Agent | None,
    backends: Callable[[Config, Path], Backend],
) -> AsyncIterator[tuple["Sampler", CheckpointSnapshot | None]]:
    """A sampler of the validation or test tasks, and the run's checkpoint if there is a run."""
    recorded = _identity_of(run_dir, config)
    if run_dir:
        _require_adapters(run_dir, recorded, config)
    with (
        tempfile.TemporaryDirectory(prefix="rftkit-eval-") as name,
        checkpoint_snapshot(run_dir, step) if run_dir else nullcontext() as model,
        Progress() as progress,
    ):
        tasks, warnings = await _held_out_tasks(config, run_dir, Path(name), recorded, split)
        for warning in warnings:
            progress.warn(warning)
        # Every model gets the prompts that the tuned one was trained on.
        requests = model.requests if model else None
        yield (
            Sampler(tasks[:limit], warnings, Path(name), progress, agent, backends, requests),
            model,
        )


def _identity_of(run_dir: Path | None, config: Config) -> Json:
    if run_dir is None:
        return {}
    with Store.read(run_dir) as store:
        recorded: Json = store.run().get("identity", {})
    if recorded.get("model", config.model) != config.model:
        raise UsageError(
            f"{run_dir} trained {recorded['model']}, but the config's model is {config.model}. "
            "Use the config that the run was trained with."
        )
    return recorded


def _require_adapters(run_dir: Path, recorded: Json, config: Config) -> None:
    trained_on = recorded.get("backend.kind", "embedded")
    if not KINDS[trained_on].capabilities.keeps_adapters:
        raise UsageError(
            f"{run_dir} was trained on {trained_on}, which keeps the weights at its service, so "
            f"there is no adapter here to measure. `rftkit show {run_dir}` has the run's "
            "validation results, from before the first step to after the last."
        )
    if not KINDS[config.backend.kind].capabilities.keeps_adapters:
        raise UsageError(
            f"The {config.backend.kind} backend cannot load the adapters in {run_dir}. "
            f'Measure them with backend.kind = "{trained_on}".'
        )


def with_train(config: Config, **changes: object) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update=changes)})


async def _held_out_tasks(
    config: Config, run_dir: Path | None, scratch: Path, recorded: Json, split: str
) -> tuple[list[Task], list[str]]:
    """The tasks of `split`, and what the user should know about them."""
    if not config.tasks.train and run_dir and (run_dir / "tasks").is_dir():
        shutil.copytree(run_dir / "tasks", scratch / "tasks")
    # The run's seed chose which tasks were held out.
    seed = recorded.get("train.seed", config.train.seed)
    tasks = await tasks_of(config, scratch, seed)
    if not (held_out := tasks.test if split == "test" else tasks.validation):
        raise UsageError(
            "There are no validation tasks to measure on. Set tasks.validation to a file of tasks "
            "that the model was not trained on."
        )
    warnings = list(tasks.warnings)
    if recorded.get("tasks", tasks.fingerprint) != tasks.fingerprint:
        warnings.append("These are not the run's tasks. Check that it was not trained on them.")
    if config.eval.samples > 1 and config.eval.temperature == 0:
        warnings.append("At temperature 0 a task's samples are all alike. Pass --temperature 1.")
    return held_out, warnings


@dataclass(frozen=True)
class Sampler:
    """Runs the same tasks through the same agent, under one model after another."""

    tasks: list[Task]
    warnings: list[str]
    scratch: Path
    progress: Progress
    agent: Agent | None
    backends: Callable[[Config, Path], Backend]
    requests: RequestOptions | None

    def judge(self, config: Config) -> Judge | None:
        return judge_for(config, {task.id: task for task in self.tasks}.__getitem__)

    async def run(
        self, config: Config, name: str, source: str, baseline: "OutsideModel | None"
    ) -> list[Sampled]:
        """Loads a model and samples it, into a store of its own so that seeds are the same."""
        self.progress.say(f"Loading {source}.")
        RemoteRecord(self.scratch / name).save(throwaway=True)
        if not any(map(is_replay, self.tasks)):  # The real agent runs them, as in any other run.
            tasks = config.tasks.model_copy(update={"transcripts": None})
            config = config.model_copy(update={"tasks": tasks})
        backend = self.backends(config, self.scratch / name)
        with Store.open(self.scratch / name) as store:
            async with start_services(
                config, store, backend, self.agent, self.requests
            ) as services:
                work = self._sample(
                    config, store, services, name, source, POLICY_STEP, services.policy
                )
                models = [await first_of(work, backend.watch())]
                if baseline:
                    model = baseline.name
                    work = self._sample(
                        config,
                        store,
                        services,
                        "yardstick",
                        model,
                        BASELINE_STEP,
                        Policy(model, 0),
                        baseline,
                    )
                    models.append(await work)
        return models

    async def run_checkpoint(
        self,
        config: Config,
        name: str,
        run_dir: Path,
        model: CheckpointSnapshot,
        baseline: "OutsideModel | None" = None,
    ) -> list[Sampled]:
        shape = {"lora_rank": model.rank, "lora_alpha": model.alpha}
        tuned = with_train(config, init_adapter=str(model.adapter), **shape)
        stage = " (warm start)" if model.steps and model.steps[-1].supervised else ""
        return await self.run(tuned, name, f"{run_dir} after step {model.step}{stage}", baseline)

    async def _sample(
        self,
        config: Config,
        store: Store,
        services: Services,
        name: str,
        source: str,
        step: int,
        policy: Policy,
        outside: "OutsideModel | None" = None,
    ) -> Sampled:
        self.progress.phase(name, len(self.tasks) * config.eval.samples)
        tick = self.progress.rollout_done
        validator = Validator(config, self.tasks, services.executor, store, None, tick, outside)
        samples, failures = await validator.sample(step, policy)
        if not samples:
            raise RunError(explained(f"No rollout of {source} finished.", failures))
        for alarm in [*failure_alarms(failures), *services.take_alarms()]:
            self.progress.warn(f"{name}: {alarm}")
        return Sampled(name, source, samples, failures)
