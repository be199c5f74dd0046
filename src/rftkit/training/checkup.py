"""Runs a few real groups and one throwaway update, and says what would stop learning."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import aiohttp

from rftkit.backends import Backend, Update
from rftkit.backends.remote import RemoteRecord
from rftkit.store import Failure, Json, Slot, Store
from rftkit.store.groups import Group, Member
from rftkit.tasks import TaskSet, load_tasks
from rftkit.training.alarms import Alarm, diagnose
from rftkit.training.collector import Collected, Collector
from rftkit.training.concurrency import first_of
from rftkit.training.config import Config
from rftkit.training.failures import explain
from rftkit.training.metrics import require_trackers
from rftkit.training.progress import Progress
from rftkit.training.run import backend_for, require_overlap, sampling_warnings
from rftkit.training.schedule import Schedule
from rftkit.training.services import Agent, Services, start_services

# One failure in a few dozen rollouts is something that training retries its way past.
_GRAVE_SHARE = 0.25


@dataclass(frozen=True)
class Checkup:
    """`problems` would stop learning, and `warnings` would slow it."""

    problems: list[str]
    warnings: list[str]
    groups: int
    groups_with_signal: int
    rollouts: int
    reward_mean: float | None
    metrics: dict[str, float]
    steps: int
    step_seconds: float | None

    def __str__(self) -> str:
        reward = "none" if self.reward_mean is None else f"{self.reward_mean:.3f}"
        lines = [
            f"Rollouts:  {self.rollouts} in {self.groups} groups, mean reward {reward}",
            f"Signal:    {self.groups_with_signal} of {self.groups} groups",
        ]
        for name, form in (
            ("truncated_rate", "Cut off:   {:.0%} of replies"),
            ("malformed_rate", "Malformed: {:.0%} of tool calls"),
            ("logprob_gap_max", "Logprobs:  sampler and learner differ by at most {:.2g}"),
        ):
            if name in self.metrics:
                lines.append(form.format(self.metrics[name]))
        if self.step_seconds is not None:
            lines.append(
                f"Time:      about {_duration(self.step_seconds)} a step, and "
                f"{_duration(self.step_seconds * self.steps)} for {self.steps} steps"
            )
        lines += ["", *(f"problem: {problem}" for problem in self.problems)]
        lines += [f"warning: {warning}" for warning in self.warnings]
        return "\n".join([*lines, "Not ready to train." if self.problems else "Ready to train."])


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{seconds < 10:d}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


async def check(
    config: Config,
    groups: int = 4,
    *,
    agent: Agent | None = None,
    backends: Callable[[Config, Path], Backend] = backend_for,
) -> Checkup:
    with tempfile.TemporaryDirectory(prefix="rftkit-check-") as name, Progress() as progress:
        scratch, small = Path(name), _scaled_down(config, groups)
        await require_trackers(config, scratch)
        tasks = await load_tasks(
            small.tasks, root=config.root, run_dir=scratch, seed=config.train.seed
        )
        progress.say(f"Loading {config.model}.")
        RemoteRecord(scratch).save(throwaway=True)
        backend = backends(small, scratch)
        require_overlap(config, backend)
        with Store.open(scratch) as store:
            async with start_services(small, store, backend, agent) as services:
                work = _examine(config, small, tasks, store, services, progress)
                return await first_of(work, backend.watch())


def _scaled_down(config: Config, groups: int) -> Config:
    """One step with no retries, which would only hide a fault and take longer."""
    train = {"groups_per_step": groups, "steps": 1, "epochs": None, "max_staleness": 0}
    written = {"count": max(2, groups), "validation_fraction": 0}
    return config.model_copy(
        update={
            "train": config.train.model_copy(update=train),
            "agent": config.agent.model_copy(update={"retries": 0}),
            "tasks": config.tasks.model_copy(update=written if config.tasks.description else {}),
        }
    )


async def _examine(
    config: Config,
    small: Config,
    tasks: TaskSet,
    store: Store,
    services: Services,
    progress: Progress,
) -> Checkup:
    started = time.perf_counter()
    batch = await _collect(small, tasks, store, services, progress)
    collecting = time.perf_counter() - started
    alarms = await _dropped_tools(batch, small, store, services)

    progress.phase("training")
    update, started = Update(services.policy, 0, {}), time.perf_counter()
    if groups := [g for each in batch for g in each.comparison.groups] or _ranked_anyhow(batch):
        update = await services.backend.train(groups, config.train.learning_rate)
    seconds = (collecting + time.perf_counter() - started) / len(batch)

    metrics, found = diagnose(batch, update, [], small)
    findings = [*_failures(batch, services), *((str(a), a.grave) for a in alarms + found)]
    findings += [(text, False) for text in sampling_warnings(config)]
    rewards = [reward for each in batch for reward in each.comparison.totals.values()]
    return Checkup(
        problems=[text for text, grave in findings if grave],
        warnings=[text for text, grave in findings if not grave] + _about_tasks(config, tasks),
        groups=len(batch),
        groups_with_signal=sum(bool(each.comparison.groups) for each in batch),
        rollouts=sum(len(each.trajectories) for each in batch),
        reward_mean=fmean(rewards) if rewards else None,
        metrics=metrics | update.metrics,
        steps=_steps(config, tasks),
        step_seconds=seconds * config.train.groups_per_step if groups else None,
    )


async def _collect(
    config: Config, tasks: TaskSet, store: Store, services: Services, progress: Progress
) -> list[Collected]:
    train, executor, tick = config.train, services.executor, progress.rollout_done
    progress.phase("collecting", train.groups_per_step * train.group_size)
    schedule = Schedule(tasks.train, train)
    collector = Collector(config, schedule, executor, store, services.judge, (), tick)
    collector.step, collector.policy = 1, services.policy
    try:
        return await collector.take(train.groups_per_step, later_steps=0)
    finally:
        await collector.close()


def _ranked_anyhow(batch: Sequence[Collected]) -> list[Group]:
    """With no signal, made-up rewards still exercise the learner. The weights are thrown away."""
    sampled = ([t.turns for t in each.trajectories if t.turns] for each in batch)
    return [
        [Member(turns, n % 2) for n, turns in enumerate(each)] for each in sampled if len(each) > 1
    ]


def _failures(batch: Sequence[Collected], services: Services) -> list[tuple[str, bool]]:
    """Each cause in words, and whether it is grave."""
    by_cause: dict[str, dict[str, Failure]] = {}
    for id_, failure in (item for each in batch for item in each.failures.items()):
        by_cause.setdefault(failure.cause, {})[id_] = failure
    rollouts = sum(len(each.trajectories) for each in batch)
    no_group = all(each.comparison.outcome == "failed" for each in batch)
    found = [
        (explain(failures)[0], no_group or len(failures) >= _GRAVE_SHARE * rollouts)
        for failures in by_cause.values()
    ]
    unscored = sum(each.unscored for each in batch) >= _GRAVE_SHARE * len(batch)
    judge = services.judge
    return found + [(text, unscored) for text in (judge.take_warnings() if judge else ())]


async def _dropped_tools(
    batch: Sequence[Collected], config: Config, store: Store, services: Services
) -> list[Alarm]:
    """Ask with and without the agent's tools. If the prompts are equal, the server drops them."""
    requests = (turn.request for each in batch for t in each.trajectories for turn in t.turns)
    if not (request := next((each for each in requests if each.get("tools")), None)):
        return []
    bare: Json = {"model": request["model"], "messages": [{"role": "user", "content": "Hi"}]}
    runtime, slot = services.runtime, batch[0].trajectories[0].rollout.slot
    assert isinstance(slot, Slot)
    sampling = replace(config.train_sampling, max_tokens=1)
    live = await runtime.open_rollout(replace(slot, split="validation"), services.policy, sampling)
    url = f"{runtime.url}/rollout/{live.wire_id}/v1/chat/completions"
    try:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            for body in (bare, {**bare, "tools": request["tools"]}):
                async with session.post(url, json=body) as reply:
                    await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        detail = f"asking {runtime.url} from this machine failed with {type(error).__name__}."
        return [Alarm("Whether the model sees the tools is unknown", detail, grave=False)]
    finally:
        await runtime.settle(live)
    if len({tuple(turn.prompt_token_ids) for turn in store.trajectory(live.id).turns}) > 1:
        return []
    return [
        Alarm(
            "The model never sees the tools",
            "its server makes the same prompt with them as without. Use a model whose chat "
            "template takes tools, or describe them in the system prompt.",
        )
    ]


def _about_tasks(config: Config, tasks: TaskSet) -> list[str]:
    if tasks.validation or config.tasks.description:
        return tasks.warnings
    advice = "Set tasks.validation or tasks.validation_fraction."
    return [*tasks.warnings, f"There are no validation tasks to show progress on. {advice}"]


def _steps(config: Config, tasks: TaskSet) -> int:
    """Only a few of the tasks of a description were written, so their count stands in."""
    train = tasks.train[:1] * config.tasks.count if config.tasks.description else tasks.train
    return Schedule(train, config.train).steps_left(0, 0)
