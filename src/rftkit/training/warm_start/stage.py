"""A run's warm start, from gathering its transcripts to its last supervised step."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import asdict
from functools import cached_property

from rftkit.backends import Update
from rftkit.config.schema import Config, WarmStartSettings
from rftkit.console import Progress
from rftkit.errors import UsageError
from rftkit.keys import without_url_secrets
from rftkit.records import Alarm, Json, Policy, Step, SupervisedBatch, Transcript
from rftkit.rollouts.outside import OutsideModel, outside_model, require_deployed_agent
from rftkit.rollouts.services import Services
from rftkit.store import Store
from rftkit.tasks import TaskSet
from rftkit.training.schedule import Schedule
from rftkit.training.status import set_status
from rftkit.training.warm_start.plan import PlannedBatch, plan_steps
from rftkit.training.warm_start.selection import Selection
from rftkit.training.warm_start.teacher import Teacher
from rftkit.transcripts import save_transcripts
from rftkit.transcripts.saved import load_transcripts
from rftkit.transcripts.withdrawals import Withdrawals, describe_withdrawn

FOLDER = "warm_start"
_TEACHER_FILE, _TRAINED_FILE = "teacher.jsonl", "trained.jsonl"


class WarmStart:
    """The supervised steps that a run has yet to take.

    Its transcripts are saved in the run before the first step, so a source that changes later, as
    a folder of captured calls does, adds nothing to a run that is resumed. Only a call that has
    been deleted or rated low since is left out, from the next step on.
    """

    def __init__(self, config: Config, tasks: TaskSet, store: Store, progress: Progress) -> None:
        assert config.warm_start is not None
        self._config, self._settings, self._tasks = config, config.warm_start, tasks
        self._store, self._progress = store, progress
        self._folder = store.run_dir / FOLDER
        self._selection = Selection(config, tasks, progress)
        self._teacher: OutsideModel | None = None
        self._has_begun = bool(store.steps())
        self._source = self._settings.transcripts or ""
        self._withdrawals = Withdrawals(
            self._source, config.root, config.min_reward(self._settings)
        )

    @classmethod
    async def due(
        cls, config: Config, tasks: TaskSet, store: Store, progress: Progress
    ) -> "WarmStart | None":
        """The warm start, if any of it is left. Its mistakes are found before the model loads."""
        steps, recorded = store.steps(), store.run().get("warm_start", {})
        if recorded and not (steps and steps[0].supervised):  # it was stopped before its first step
            await store.set_run(warm_start=(recorded := {}))
        is_over = bool(steps) and len(steps) >= recorded.get("steps", 0)
        if steps and (config.warm_start or not is_over):
            _refuse_changes(config.warm_start, recorded, store)
        if is_over or not config.warm_start:
            return None
        warm_start = cls(config, tasks, store, progress)
        await asyncio.to_thread(warm_start._read)
        return warm_start

    async def gather(self, services: Services) -> int:
        """Settle the transcripts, running the teacher if there is one. Returns the step count."""
        if not self._has_begun:
            await self._settle(services)
        return len(self._plan)

    async def steps(self, services: Services, done: int) -> AsyncIterator[tuple[Step, Policy]]:
        """Trains each step after `done`. The caller records one before it asks for the next."""
        policy = services.policy
        for number, planned in enumerate(self._plan[done:], done + 1):
            await self._enter("training")
            started = time.perf_counter()
            batches = await self._batches(planned, services, policy)
            if batches:
                update = await services.backend.train_supervised(batches)
            else:
                update = Update(policy, trained_tokens=0, metrics={})
            policy = update.policy
            yield self._step_of(number, update, time.perf_counter() - started), policy

    async def _batches(
        self, planned: list[PlannedBatch], services: Services, policy: Policy
    ) -> list[SupervisedBatch]:
        kept = self._selection.kept
        ids = [kept[at].id for batch in planned for at in batch.transcripts]
        withdrawn = await asyncio.to_thread(self._withdrawals.among, ids)
        batches = []
        for positions, rate in planned:
            turns = []
            for at in positions:
                if kept[at].id not in withdrawn:
                    turns += await services.runtime.supervised_turns(kept[at], policy.model)
            if turns:
                batches.append(SupervisedBatch(turns, rate))
        return batches

    @cached_property
    def _plan(self) -> list[list[PlannedBatch]]:
        return plan_steps(len(self._selection.kept), self._settings, self._config.train.seed)

    async def _settle(self, services: Services) -> None:
        selection = self._selection
        if self._teacher:
            selection.add(await self._teach(self._teacher, services))
        await self._enter("training")
        await selection.fit_to_model(services)
        selection.require_some()
        await asyncio.to_thread(save_transcripts, self._folder / _TRAINED_FILE, selection.kept)
        count = len(selection.kept)
        record = {
            "transcripts": count,
            "left_out": selection.chooser.left_out,
            "replies_left_out": selection.chooser.faults,
            "steps": len(self._plan),
        }
        await self._store.set_run(warm_start={**record, "settings": _fixed(self._settings)})
        self._progress.say(f"Warm start on {count:,} transcripts. {selection}")

    def _read(self) -> None:
        settings, selection = self._settings, self._selection
        if self._has_begun:
            self._read_saved()
            return
        if settings.transcripts:
            selection.read(settings.transcripts)
        if settings.model:
            reached_by = settings.api_base, settings.api_key_env
            self._teacher = outside_model(settings.model, *reached_by, "warm_start.model =")
            require_deployed_agent(self._teacher, self._config)
        else:
            selection.require_some()

    def _read_saved(self) -> None:
        path = self._folder / _TRAINED_FILE
        saved = load_transcripts(path)
        if len(saved) != self._store.run()["warm_start"]["transcripts"]:
            raise UsageError(f"{path} has changed. Put it back, or start a new run.")
        self._selection.restore(saved)
        if withdrawn := self._withdrawals.among(each.id for each in saved):
            said = describe_withdrawn(len(withdrawn), self._source)
            if all(each.id in withdrawn for each in saved):
                raise UsageError(f"{said} None is left, so put them back or start a new run.")
            self._progress.warn(said)

    async def _teach(self, model: OutsideModel, services: Services) -> list[Transcript]:
        train = self._tasks.train
        count = min(len(train), self._settings.max_tasks)
        self._progress.say(
            f"Running {model.name} on {count:,} of {len(train):,} training tasks"
            + (" (warm_start.max_tasks)." if count < len(train) else ".")
        )
        await set_status(self._store, "teaching")
        # From the end of the first epoch, so that GRPO begins on tasks that it has not been shown.
        order = Schedule(train, self._config.train)
        tasks = [order.task(len(train) - 1 - n) for n in range(count)]
        teacher = Teacher(self._config, model, self._store, services, self._progress)
        transcripts = await teacher.transcripts(tasks, self._selection.chooser.faults)
        await asyncio.to_thread(save_transcripts, self._folder / _TEACHER_FILE, transcripts)
        return transcripts

    def _step_of(self, number: int, update: Update, seconds: float) -> Step:
        alarms = []
        if dropped := int(update.metrics.pop("dropped_turns", 0)):
            text = "ART left them out whole. Raise backend.max_context, and start a new run."
            alarms.append(
                Alarm("turns_too_long", dropped, text, f"{dropped} replies were too long")
            )
        return Step(
            step=number,
            policy_step=update.policy.step,
            reward_mean=None,
            seconds=seconds,
            trained_tokens=update.trained_tokens,
            groups={},
            # GRPO's loss and gradients are on another scale, and must not share a curve with these.
            metrics={f"supervised_{name}": value for name, value in update.metrics.items()},
            alarms=alarms,
            rules=asdict(self._config.rules),
            supervised=True,
        )

    async def _enter(self, status: str) -> None:
        self._progress.phase("warm start")
        await set_status(self._store, status)


def _fixed(settings: WarmStartSettings) -> Json:
    """The settings that the supervised steps depend on."""
    fixed = settings.model_dump(exclude={"api_base", "api_key_env"})
    return fixed | {
        "transcripts": settings.transcripts and without_url_secrets(settings.transcripts)
    }


def _refuse_changes(settings: WarmStartSettings | None, recorded: Json, store: Store) -> None:
    if not recorded:
        reason = "it has taken steps of GRPO, and a warm start comes before them"
    elif settings is None:
        reason = "its warm start is unfinished, and the config has no [warm_start]"
    elif changes := [k for k, v in _fixed(settings).items() if recorded["settings"].get(k, v) != v]:
        reason = f"warm_start.{changes[0]} was {recorded['settings'][changes[0]]!r}"
    else:
        return
    taught = store.run_dir.absolute() / FOLDER / _TEACHER_FILE
    raise UsageError(
        f"{store.run_dir} holds a run that cannot go on, because {reason}. Undo that, or start a "
        "new run with --run-dir."
        + f' To pay no teacher again, set warm_start.transcripts = "{taught}".'
        * taught.is_file()
    )
