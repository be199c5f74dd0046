"""A run's warm start, from gathering its transcripts to its last supervised step."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import asdict

from rftkit.backends import Update
from rftkit.backends.protocol import steerable
from rftkit.config.schema import Config, WarmStartSettings
from rftkit.console import Progress
from rftkit.errors import UsageError
from rftkit.keys import without_url_secrets
from rftkit.records import Alarm, Json, Policy, Step, SupervisedBatch, SupervisedTurn, Transcript
from rftkit.rollouts.services import Services
from rftkit.store import Store
from rftkit.tasks import TaskSet
from rftkit.training.rates import supervised_rate
from rftkit.training.status import set_status
from rftkit.training.teacher.budget import first_tasks
from rftkit.training.teacher.selection import Selection
from rftkit.training.teacher.teacher import Teacher, teacher_model
from rftkit.training.warm_start.plan import Plan, PlannedBatch, PlannedStep
from rftkit.transcripts.saved import TEACHER_FILE, TRAINED_FILE, load_transcripts, save_transcripts
from rftkit.transcripts.withdrawals import Withdrawals, describe_withdrawn

_PLAINEST = Transcript(
    "", [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
)
# A config that leaves these to rftkit goes on with whatever its run began with.
_CHOSEN = ("epochs", "learning_rate")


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
        self._selection = Selection(config, tasks, progress)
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

    async def gather(self, services: Services, teacher: Teacher | None) -> int:
        """Settle the transcripts, running the teacher if there is one.

        Returns the fewest steps that the warm start will have in all.
        """
        if not self._has_begun:
            # A backend that cannot imitate under this model's prompts says so, at no cost yet.
            turns = await services.runtime.supervised_turns(_PLAINEST, services.policy.model)
            await services.backend.turn_problems(turns)
            await self._settle(services, teacher)
        return len(self._plan(services).steps(self._losses()))

    async def steps(self, services: Services) -> AsyncIterator[tuple[Step, Policy, int]]:
        """Trains each step that is left, and gives it with the fewest that will come after it.

        The caller records one before it asks for the next.
        """
        plan, policy, losses = self._plan(services), services.policy, self._losses()
        done = len(self._store.steps())
        planned = plan.steps(losses)
        while done < len(planned):
            await self._enter("training")
            started, this = time.perf_counter(), planned[done]
            update = await self._train(this.batches, services, policy)
            policy = update.policy
            done += 1
            if this.is_measured:
                turns = await self._turns(plan.held_out, services, policy)
                loss = await steerable(services.backend).supervised_loss(turns) if turns else 0.0
                update.metrics["held_out_loss"] = loss
                losses.append(loss)
                planned = plan.steps(losses)
                record = self._store.run()["warm_start"] | {"steps": len(planned)}
                await self._store.set_run(warm_start=record)
            seconds = time.perf_counter() - started
            update.metrics["epochs"] = _transcripts_in(planned[:done]) / len(self._selection.kept)
            pace = seconds / _transcripts_in([this])
            update.metrics["seconds_left"] = pace * _transcripts_in(planned[done:])
            yield self._step_of(done, update, seconds), policy, len(planned) - done

    async def _train(
        self, planned: list[PlannedBatch], services: Services, policy: Policy
    ) -> Update:
        withdrawn = await self._withdrawn([at for batch in planned for at in batch.transcripts])
        batches = []
        for positions, rate in planned:
            if turns := await self._turns(positions, services, policy, withdrawn):
                batches.append(SupervisedBatch(turns, rate))
        if not batches:
            return Update(policy, trained_tokens=0, metrics={})
        return await services.backend.train_supervised(batches)

    async def _turns(
        self,
        positions: Sequence[int],
        services: Services,
        policy: Policy,
        withdrawn: Collection[str] = (),
    ) -> list[SupervisedTurn]:
        turns = []
        for transcript in (self._selection.kept[at] for at in positions):
            if transcript.id not in withdrawn:
                turns += await services.runtime.supervised_turns(transcript, policy.model)
        return turns

    async def _withdrawn(self, positions: list[int]) -> set[str]:
        ids = [self._selection.kept[at].id for at in positions]
        return await asyncio.to_thread(self._withdrawals.among, ids)

    def _losses(self) -> list[float]:
        measured = (step.metrics.get("supervised_held_out_loss") for step in self._store.steps())
        return [loss for loss in measured if loss is not None]

    def _plan(self, services: Services) -> Plan:
        recorded = self._store.run()["warm_start"]["settings"]
        settings = self._settings.model_copy(update={key: recorded[key] for key in _CHOSEN})
        return plan_for(len(self._selection.kept), settings, self._config, services)

    async def _settle(self, services: Services, teacher: Teacher | None) -> None:
        selection = self._selection
        if teacher:
            selection.add(await self._teach(services, teacher))
        await self._enter("training")
        await selection.fit_to_model(services)
        selection.require_some()
        await asyncio.to_thread(
            save_transcripts, self._store.run_dir / TRAINED_FILE, selection.kept
        )
        count = len(selection.kept)
        plan = plan_for(count, self._settings, self._config, services)
        record = {
            "transcripts": count,
            "left_out": selection.chooser.left_out,
            "replies_left_out": selection.chooser.faults,
            "steps": len(plan.steps()),
            "settings": _fixed(self._settings) | {"learning_rate": plan.rate},
        }
        await self._store.set_run(warm_start=record)
        self._progress.say(f"Warm start on {count:,} transcripts. {selection}")
        if plan.held_out:
            self._progress.say(
                f"It trains until the loss on {len(plan.held_out)} of them stops falling, and "
                "then once more on all."
            )

    def _read(self) -> None:
        settings, selection = self._settings, self._selection
        if self._has_begun:
            self._read_saved()
            return
        if settings.transcripts:
            selection.read(settings.transcripts)
        if settings.model:
            teacher_model(self._config)  # which refuses one that cannot be used
        else:
            selection.require_some()

    def _read_saved(self) -> None:
        path = self._store.run_dir / TRAINED_FILE
        saved = load_transcripts(path)
        if len(saved) != self._store.run()["warm_start"]["transcripts"]:
            raise UsageError(f"{path} has changed. Put it back, or start a new run.")
        self._selection.kept = self._selection.as_now(saved)
        if withdrawn := self._withdrawals.among(each.id for each in saved):
            said = describe_withdrawn(len(withdrawn), self._source)
            if all(each.id in withdrawn for each in saved):
                raise UsageError(f"{said} None is left, so put them back or start a new run.")
            self._progress.warn(said)

    async def _teach(self, services: Services, teacher: Teacher) -> list[Transcript]:
        train = self._tasks.train
        tasks = first_tasks(self._config, train, services.backend.capabilities)
        said = f"Running {self._settings.model} on {len(tasks):,} of {len(train):,} training tasks"
        if len(tasks) == len(train):
            said += "."
        elif later := self._settings.max_tasks - len(tasks):
            said += f". The other {later:,} of warm_start.max_tasks are for those that GRPO fails."
        else:
            said += " (warm_start.max_tasks)."
        self._progress.say(said)
        await set_status(self._store, "teaching", teaching_tasks=len(tasks))
        return await teacher.first_transcripts(tasks, self._selection.chooser.faults)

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


def plan_for(count: int, settings: WarmStartSettings, config: Config, services: Services) -> Plan:
    rate = settings.learning_rate or supervised_rate(services.width)
    can_measure = services.backend.capabilities.is_steerable
    return Plan(count, settings, rate, config.train.seed, can_measure)


def _transcripts_in(steps: Sequence[PlannedStep]) -> int:
    return sum(len(batch.transcripts) for step in steps for batch in step.batches)


def _fixed(settings: WarmStartSettings) -> Json:
    """The settings that the supervised steps depend on."""
    fixed = settings.model_dump(exclude={"api_base", "api_key_env"})
    return fixed | {
        "transcripts": settings.transcripts and without_url_secrets(settings.transcripts)
    }


def _changes(settings: WarmStartSettings, recorded: Json) -> list[str]:
    # The teacher's budget may be raised, or cut, for the rest of the run.
    free = {"max_tasks", *(key for key in _CHOSEN if getattr(settings, key) is None)}
    fixed = _fixed(settings).items()
    return [key for key, value in fixed if key not in free and recorded.get(key, value) != value]


def _refuse_changes(settings: WarmStartSettings | None, recorded: Json, store: Store) -> None:
    if not recorded:
        reason = "it has taken steps of GRPO, and a warm start comes before them"
    elif settings is None:
        reason = "its warm start is unfinished, and the config has no [warm_start]"
    elif changes := _changes(settings, recorded["settings"]):
        reason = f"warm_start.{changes[0]} was {recorded['settings'][changes[0]]!r}"
    else:
        return
    taught = store.run_dir.absolute() / TEACHER_FILE
    raise UsageError(
        f"{store.run_dir} holds a run that cannot go on, because {reason}. Undo that, or start a "
        "new run with --run-dir."
        + f' To pay no teacher again, set warm_start.transcripts = "{taught}".'
        * taught.is_file()
    )
