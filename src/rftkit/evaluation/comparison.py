"""Compares the base model with a checkpoint or a baseline model, in a scratch folder."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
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
from rftkit.evaluation.scorecard import Score, Scorecard, by_reward, task_means
from rftkit.evaluation.scoring import floor_of, needs_judge, outcomes_of
from rftkit.evaluation.statistics import rate_of
from rftkit.evaluation.validation import Samples, Validator, wins
from rftkit.records import FailedRollout, Json, Policy, Task
from rftkit.rewards.judge.judge import Judge
from rftkit.rollouts import agent_metrics
from rftkit.rollouts.backend_setup import backend_for
from rftkit.rollouts.failures import count_failures, explained, failure_alarms
from rftkit.rollouts.services import Agent, Services, start_services
from rftkit.runtime.options import RequestOptions
from rftkit.store import Store
from rftkit.store.run_status import warm_started
from rftkit.tasks import load_tasks

if TYPE_CHECKING:
    from rftkit.evaluation.baseline_model import BaselineModel


@dataclass(frozen=True)
class _Sampled:
    """One model's rollouts on the validation tasks."""

    name: str
    source: str
    samples: Samples
    failures: list[FailedRollout]


async def evaluate(
    config: Config,
    run_dir: Path | None,
    step: str = "best",
    *,
    baseline: "BaselineModel | None" = None,
    limit: int | None = None,
    agent: Agent | None = None,
    backends: Callable[[Config, Path], Backend] = backend_for,
) -> Scorecard:
    """Measure the base model, a checkpoint of the run if one is named, and the baseline if any."""
    recorded = _identity_of(run_dir, config)
    if run_dir:
        _require_adapters(run_dir, recorded, config)
    with (
        tempfile.TemporaryDirectory(prefix="rftkit-eval-") as name,
        checkpoint_snapshot(run_dir, step) if run_dir else nullcontext() as model,
        Progress() as progress,
    ):
        tasks = await _validation_tasks(config, run_dir, Path(name), recorded, progress)
        # Both models get the prompts that the tuned one was trained on.
        requests = model.requests if model else None
        sampler = _Sampler(tasks[:limit], Path(name), progress, agent, backends, requests)
        plain = _with_train(config, init_adapter=None)
        models = await sampler.run(plain, "base", config.model, baseline)
        if model and run_dir:
            models[1:1] = await sampler.run_checkpoint(config, "tuned", run_dir, model)
            warm = warm_started(model.steps)
            if warm and warm.policy_step < model.steps[-1].policy_step:
                with checkpoint_snapshot(run_dir, str(warm.step)) as first:
                    models[1:1] = await sampler.run_checkpoint(
                        config, "warm-started", run_dir, first
                    )
        scores = await _scores(models, config)
        return Scorecard(len(sampler.tasks), config.eval.samples, config.eval.temperature, scores)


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


def _with_train(config: Config, **changes: object) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update=changes)})


async def _validation_tasks(
    config: Config, run_dir: Path | None, scratch: Path, recorded: Json, progress: Progress
) -> list[Task]:
    if config.tasks.description and run_dir and (run_dir / "tasks").is_dir():
        shutil.copytree(run_dir / "tasks", scratch / "tasks")
    # The run's seed chose which tasks were held out.
    seed = recorded.get("train.seed", config.train.seed)
    tasks = await load_tasks(config.tasks, root=config.root, run_dir=scratch, seed=seed)
    if not tasks.validation:
        raise UsageError(
            "There are no validation tasks to measure on. Set tasks.validation to a file of tasks "
            "that the model was not trained on."
        )
    for warning in tasks.warnings:
        progress.warn(warning)
    if recorded.get("tasks", tasks.fingerprint) != tasks.fingerprint:
        progress.warn("These are not the run's tasks. Check that it was not trained on them.")
    if config.eval.samples > 1 and config.eval.temperature == 0:
        progress.warn("At temperature 0 a task's samples are all alike. Pass --temperature 1.")
    return tasks.validation


@dataclass(frozen=True)
class _Sampler:
    """Runs the same tasks through the same agent, under one model after another."""

    tasks: list[Task]
    scratch: Path
    progress: Progress
    agent: Agent | None
    backends: Callable[[Config, Path], Backend]
    requests: RequestOptions | None

    async def run(
        self, config: Config, name: str, source: str, baseline: "BaselineModel | None"
    ) -> list[_Sampled]:
        """Loads a model and samples it, into a store of its own so that seeds are the same."""
        self.progress.say(f"Loading {source}.")
        RemoteRecord(self.scratch / name).save(throwaway=True)
        backend = self.backends(config, self.scratch / name)
        with Store.open(self.scratch / name) as store:
            async with start_services(
                config, store, backend, self.agent, self.requests
            ) as services:
                work = self._sample(config, store, services, name, source, 0, services.policy)
                models = [await first_of(work, backend.watch())]
                if baseline:
                    services.runtime.set_baseline(baseline)
                    model = baseline.model
                    work = self._sample(
                        config, store, services, "yardstick", model, 1, Policy(model, 0)
                    )
                    models.append(await work)
        return models

    async def run_checkpoint(
        self, config: Config, name: str, run_dir: Path, model: CheckpointSnapshot
    ) -> list[_Sampled]:
        shape = {"lora_rank": model.rank, "lora_alpha": model.alpha}
        tuned = _with_train(config, init_adapter=str(model.adapter), **shape)
        stage = " (warm start)" if model.steps and model.steps[-1].supervised else ""
        return await self.run(tuned, name, f"{run_dir} after step {model.step}{stage}", None)

    async def _sample(
        self,
        config: Config,
        store: Store,
        services: Services,
        name: str,
        source: str,
        step: int,
        policy: Policy,
    ) -> _Sampled:
        self.progress.phase(name, len(self.tasks) * config.eval.samples)
        tick = self.progress.rollout_done
        validator = Validator(config, self.tasks, services.executor, store, None, tick)
        samples, failures = await validator.sample(step, policy)
        if not samples:
            raise RunError(explained(f"No rollout of {source} finished.", failures))
        for alarm in [*failure_alarms(failures), *services.take_alarms()]:
            self.progress.warn(f"{name}: {alarm}")
        return _Sampled(name, source, samples, failures)


async def _scores(models: list[_Sampled], config: Config) -> list[Score]:
    base, rules, scores = models[0], config.rules, []
    everything = [trajectory for each in models for trajectory in each.samples.values()]
    if all(map(rules.failure, everything)):
        raise RunError(explained("No rollout of any model finished.", base.failures))
    judged = config.judge and needs_judge(everything, rules)
    judge = Judge(config.judge, config.train.seed) if config.judge and judged else None
    floor, threshold = floor_of(everything, rules), config.eval.success_threshold
    for each in models:
        found, counted, unscored = {}, len(each.samples), 0
        if judge is None:
            ours = outcomes_of(each.samples, floor, rules, threshold)
            theirs = None if each is base else outcomes_of(base.samples, floor, rules, threshold)
            found, counted = by_reward(ours, theirs, config.eval.samples), len(ours)
        elif each is not base:
            won, unscored = await wins(each.samples, base.samples, judge, rules)
            found, counted = {"win_rate": rate_of(list(task_means(won).values()))}, len(won)
        found |= count_failures(each.failures, unscored)
        found["metrics"] = agent_metrics.own(agent_metrics.averaged(each.samples.values()))
        scores.append(Score(each.name, each.source, counted, **found))
    return scores
