"""`rftkit check`: runs a few real groups and throwaway updates, to find what stops learning."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import aiohttp

from rftkit.backends import Backend, Update
from rftkit.backends.remote import RemoteRecord
from rftkit.concurrency import first_of
from rftkit.config.prompts import request_options
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import RftError
from rftkit.records import Alarm, Blame, Comparison, Json, Member, Slot, Task
from rftkit.rewards.success import ask_for_threshold
from rftkit.rollouts.backend_setup import (
    backend_for,
    require_overlap,
    require_supervised,
    sampling_warnings,
)
from rftkit.rollouts.describe import describe_teacher
from rftkit.rollouts.failures import by_cause, failure_alarm
from rftkit.rollouts.services import Agent, Services, start_services
from rftkit.rollouts.task_loading import tasks_of
from rftkit.runtime.options import PROMPT_FORMAT
from rftkit.store import Store
from rftkit.tasks import TaskSet
from rftkit.training.batch import Batch
from rftkit.training.collector import Collector
from rftkit.training.diagnostics.alarms import all_alarms, logprob_mismatch
from rftkit.training.diagnostics.audit import audit_reward
from rftkit.training.diagnostics.calls import CallLog, several_models
from rftkit.training.diagnostics.health import Health
from rftkit.training.diagnostics.preflight_report import PreflightReport
from rftkit.training.diagnostics.step_time import step_seconds
from rftkit.training.diagnostics.warm_start_time import warm_start_seconds
from rftkit.training.reporting.trackers import require_trackers
from rftkit.training.schedule import Schedule
from rftkit.training.steering import Steering
from rftkit.training.teacher.teacher import Teacher
from rftkit.training.warm_start import WarmStart

# One failure in a few dozen rollouts is something that training retries its way past.
_BLOCKING_SHARE = 0.25
# So short a step is mostly fixed costs, which scaling a few groups would multiply.
_SHORT_STEP = 20
_MENDED_BY_WARM_START = (
    "no_signal",
    "flat_groups",
    "tools_unused",
    "malformed_rate",
    "truncated_rate",
)
_TOOLS_RUN = (
    "This check runs your agent with its real tools, so whatever they send or change is real. "
    "Press Ctrl-C now if they should first point at a test system."
)
_AUDIT_RUNS = "The reward audit runs them again with scripted replies, which --no-audit skips."


async def check(
    config: Config,
    groups: int = 4,
    *,
    may_time_a_step: bool = False,
    audit: bool = True,
    agent: Agent | None = None,
    backends: Callable[[Config, Path], Backend] = backend_for,
) -> PreflightReport:
    with tempfile.TemporaryDirectory(prefix="rftkit-check-") as name, Progress() as progress:
        scratch, small = Path(name), _scaled_down(config, groups)
        if not config.tasks.transcripts:
            progress.say(f"{_TOOLS_RUN} {_AUDIT_RUNS}" if audit else _TOOLS_RUN)
        await require_trackers(config, scratch)
        tasks = await tasks_of(small, scratch, config.train.seed)
        progress.say(f"Loading {config.model}.")
        RemoteRecord(scratch).save(throwaway=True)
        backend = backends(small, scratch)
        require_overlap(config, backend)
        require_supervised(config, backend)
        log = CallLog.over(request_options(config.model_dump(), PROMPT_FORMAT, None))
        with Store.open(scratch) as store:
            # With no GRPO to follow, the teacher keeps none of its few tasks for later.
            alone = small.model_copy(update={"train": small.train.model_copy(update={"steps": 0})})
            warm_start = await WarmStart.due(alone, tasks, store, progress)
            async with start_services(small, store, backend, agent, log) as services:
                work = _examine(
                    config, small, tasks, store, services, log, progress, may_time_a_step
                )
                report, batch = await first_of(work, backend.watch())
                if audit and not config.tasks.transcripts:  # Replay's reward is our own.
                    auditing = audit_reward(small, tasks, batch.groups, store, services, progress)
                    report = replace(report, audit=await first_of(auditing, backend.watch()))
                if not warm_start:
                    return report
                teacher = Teacher.of(alone, store, services, progress)
                trying = _with_warm_start(
                    report, warm_start, teacher, config, tasks, store, services
                )
                return await first_of(trying, backend.watch())


async def _with_warm_start(
    report: PreflightReport,
    warm_start: WarmStart,
    teacher: Teacher | None,
    config: Config,
    tasks: TaskSet,
    store: Store,
    services: Services,
) -> PreflightReport:
    """Fits the transcripts to the model, tries the teacher on a few tasks, and times both."""
    try:
        await warm_start.gather(services, teacher)
        seconds = await warm_start_seconds(config, _trained(config, tasks), store, services)
    except RftError as error:
        return replace(report, problems=[*report.problems, str(error)])
    record = store.run()
    said = [f"{record['warm_start']['transcripts']:,} transcripts to train on"]
    said += [describe_teacher(record["teacher"])] if "teacher" in record else []
    return replace(report, warm_start="; ".join(said), warm_start_seconds=seconds)


def _scaled_down(config: Config, groups: int) -> Config:
    """One step with no retries, which would only hide a fault and take longer."""
    train: Json = {"groups_per_step": groups, "steps": 1, "epochs": None, "max_staleness": 0}
    train["adaptive_groups"] = False  # Whole groups say more about a few tasks.
    written = {"count": max(2, groups), "validation_fraction": 0, "test_fraction": None}
    taught = {"max_tasks": min(groups, config.warm_start.max_tasks)} if config.warm_start else {}
    return config.model_copy(
        update={
            "warm_start": config.warm_start and config.warm_start.model_copy(update=taught),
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
    log: CallLog,
    progress: Progress,
    may_time_a_step: bool,
) -> tuple[PreflightReport, Batch]:
    collector = Collector(
        small,
        Schedule(tasks.train, small.train),
        services.executor,
        store,
        services.judge,
        (),
        progress.rollout_done,
    )
    collector.step, collector.policy = 1, services.policy
    # The first group takes the imports and the warming up, which would be taken for a step's time.
    batch = Batch([])
    try:
        for size in filter(None, (1, small.train.groups_per_step - 1)):
            log.policy_names.add(collector.policy.model)
            latest, update, seconds = await _step(config, size, collector, services, progress)
            batch += latest
        calls, tools = log.kinds(), log.tools(batch.turns)
        whole = config.train.groups_per_step
        is_cheap = seconds and seconds < _SHORT_STEP and not services.judge
        if may_time_a_step and is_cheap and not batch.failures and whole > len(latest.groups):
            timed, _, measured = await _step(config, whole, collector, services, progress)
            if timed.failures:  # perhaps only under a whole step's load
                batch += timed
            else:
                seconds = measured
    finally:
        await collector.close()
    dropped_tools = await _dropped_tools(batch, small, store, services)

    health = Health(batch, update, [], small)
    # The update saw only the latest groups, and the earlier ones were sampled by other weights.
    mismatch = logprob_mismatch(replace(health, batch=latest))
    found = {alarm.code: alarm for alarm in (*all_alarms(health), *mismatch)}
    if config.warm_start:  # these tell of the base model, and GRPO will not start from that
        found = {code: each for code, each in found.items() if code not in _MENDED_BY_WARM_START}
    alarms = [*_failure_alarms(batch, services), *dropped_tools, *found.values()]
    alarms += _unknown_success(config, health)
    means = batch.metric_means()
    notes = several_models(calls) + sampling_warnings(config, services.backend.capabilities)
    notes += map(str, services.take_alarms())
    report = PreflightReport(
        problems=[str(alarm) for alarm in alarms if alarm.blocking] + tasks.problems,
        warnings=[str(a) for a in alarms if not a.blocking] + notes + _about_tasks(config, tasks),
        groups=len(batch.groups),
        groups_with_signal=sum(bool(group.comparisons) for group in batch.groups),
        rollouts=len(batch.trajectories),
        reward_mean=batch.reward_mean,
        metrics=health.metrics | means.values | update.metrics,
        metric_rollouts=means.rollouts,
        steps=_steps(config, tasks),
        step_seconds=seconds,
        calls=calls,
        tools=tools,
        **batch.failure_counts(),
    )
    return report, batch


async def _step(
    config: Config, size: int, collector: Collector, services: Services, progress: Progress
) -> tuple[Batch, Update, float | None]:
    """`size` groups, the update on them, and what a whole step would take if there was one."""
    progress.phase("collecting", size * config.train.group_size)
    started = time.perf_counter()
    batch = await collector.take(size, later_steps=0)
    collected = time.perf_counter()
    groups = batch.comparisons or _with_made_up_rewards(batch)
    if not groups:
        return batch, Update(collector.policy, 0, {}), None
    progress.phase("training")
    steering = Steering(config, services.backend, services.width)
    update = await steering.update(groups, (), len(groups), earlier=(), later_steps=0)
    collector.step, collector.policy = collector.step + 1, update.policy
    training = time.perf_counter() - collected
    return batch, update, step_seconds(batch, collected - started, training, config)


def _with_made_up_rewards(batch: Batch) -> list[Comparison]:
    """Comparisons that exercise the learner when none has signal. The weights are thrown away."""
    sampled = ([t.turns for t in each.trajectories if t.turns] for each in batch.groups)
    return [
        [Member(turns, n % 2) for n, turns in enumerate(each)] for each in sampled if len(each) > 1
    ]


def _failure_alarms(batch: Batch, services: Services) -> list[Alarm]:
    """One for each cause. Misses do not block learning, so long as some rollouts finish."""
    broken = not batch.has_earned or all(group.outcome == "failed" for group in batch.groups)
    found = []
    for failed in by_cause(batch.failures):
        lost = sum(each.blame is not Blame.MISS for each in failed)
        blocking = broken or lost >= _BLOCKING_SHARE * len(batch.trajectories)
        found.append(replace(failure_alarm(failed), blocking=blocking))
    blocking = fmean(group.unscored for group in batch.groups) >= _BLOCKING_SHARE
    unscored = services.judge.take_alarms() if services.judge else []
    return found + [replace(alarm, blocking=blocking) for alarm in unscored]


def _unknown_success(config: Config, health: Health) -> list[Alarm]:
    """A problem if training would stop to ask for it."""
    if health.threshold is not None or not config.train.stop_at:
        return []
    return [Alarm("success_unknown", 1, ask_for_threshold(health.rewards_seen), blocking=True)]


async def _dropped_tools(
    batch: Batch, config: Config, store: Store, services: Services
) -> list[Alarm]:
    """Ask with and without the agent's tools. If the prompts are equal, the server drops them."""
    requests = (turn.request for turn in batch.turns)
    if not (request := next((each for each in requests if each.get("tools")), None)):
        return []
    bare: Json = {"model": request["model"], "messages": [{"role": "user", "content": "Hi"}]}
    runtime, slot = services.runtime, batch.trajectories[0].rollout.slot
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
        return [Alarm("tools_unchecked", 1, detail, "Whether the model sees the tools is unknown")]
    finally:
        await runtime.settle(live)
    if len({tuple(turn.prompt_token_ids) for turn in store.trajectory(live.id).turns}) > 1:
        return []
    text = (
        "its server makes the same prompt with them as without. Use a model whose chat template "
        "takes tools, or describe them in the system prompt."
    )
    return [Alarm("tools_unseen", 1, text, "The model never sees the tools", blocking=True)]


def _about_tasks(config: Config, tasks: TaskSet) -> list[str]:
    warnings = [text for text in tasks.warnings if text not in tasks.problems]
    if tasks.validation or config.tasks.description:
        return warnings
    advice = "Set tasks.validation or tasks.validation_fraction."
    return [*warnings, f"There are no validation tasks to show progress on. {advice}"]


def _steps(config: Config, tasks: TaskSet) -> int:
    return Schedule(_trained(config, tasks), config.train).steps_left(0, 0)


def _trained(config: Config, tasks: TaskSet) -> list[Task]:
    """The run's tasks. Few of a description's were written, so their count stands in."""
    return tasks.train[:1] * config.tasks.count if config.tasks.description else tasks.train
