"""Runs the agent on training tasks against a teacher model, and keeps the rollouts that pass."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property

from rftkit.concurrency import all_of
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.scoring import rewards_of
from rftkit.records import Alarm, Blame, Policy, Slot, Task, Trajectory, Transcript
from rftkit.rewards.passing import PASSING_SCORE, given_reward, passes
from rftkit.rewards.success import pass_mark, required_threshold
from rftkit.rollouts.describe import describe_teacher
from rftkit.rollouts.executor import Filled
from rftkit.rollouts.failures import failure_alarms
from rftkit.rollouts.outside import OutsideModel, outside_model, require_deployed_agent
from rftkit.rollouts.outside.production import UNREADABLE
from rftkit.rollouts.reuse import reusable, reusable_among
from rftkit.rollouts.services import Services
from rftkit.rollouts.usage import tokens_of
from rftkit.store import Store
from rftkit.transcripts.replies import Faults
from rftkit.transcripts.rollouts import from_trajectory
from rftkit.transcripts.saved import TEACHER_FILE, load_transcripts, save_transcripts

_TRIAL_TASKS = 8
"""These come first, so that an agent that earns nothing costs little."""
_ASKING = "which of the teacher's rollouts are good", "warm_start.min_reward"


def teacher_model(config: Config) -> OutsideModel:
    settings = config.warm_start
    assert settings is not None and settings.model is not None
    reached_by = settings.api_base, settings.api_key_env
    model = outside_model(settings.model, *reached_by, "warm_start.model =")
    require_deployed_agent(model, config)
    return model


class Teacher:
    """One rollout for each task. They are stored like any other, so none is paid for twice."""

    def __init__(
        self, config: Config, store: Store, services: Services, progress: Progress
    ) -> None:
        assert config.warm_start is not None and config.warm_start.model is not None
        self.config, self.store, self.services, self.progress = config, store, services, progress
        self._settings, self._name = config.warm_start, config.warm_start.model
        stored = (store.trajectory(each.id) for each in store.rollouts(split="teacher"))
        # Every attempt that has cost something, in this process or an earlier one.
        self._paid = {t.rollout.id: t for t in stored if t.turns and t.answered_by == self._name}
        by_task = ((t.rollout.slot.task_id, t) for t in self._paid.values() if t.rollout.slot)
        self._latest = reusable_among(by_task, reusable(store, config.rules))

    @classmethod
    def of(
        cls, config: Config, store: Store, services: Services, progress: Progress
    ) -> "Teacher | None":
        """The run's, if it has one. The warm start and GRPO share it, and so its budget."""
        is_named = config.warm_start and config.warm_start.model
        return cls(config, store, services, progress) if is_named else None

    @cached_property
    def _model(self) -> OutsideModel:
        """Only when it is asked something, so that a run with no budget left needs no key."""
        return teacher_model(self.config)

    @property
    def tasks_run(self) -> int:
        """How much of `warm_start.max_tasks` is spent."""
        return len(self._paid_tasks())

    async def first_transcripts(self, tasks: Sequence[Task], faults: Faults) -> list[Transcript]:
        """Those of the rollouts that pass. Replies that are not learned are counted in `faults`."""
        await self.store.add_tasks(tasks)
        numbered = list(enumerate(tasks))
        slots: list[Filled] = []
        self.progress.phase("teaching", len(tasks))
        for some in (numbered[:_TRIAL_TASKS], numbered[_TRIAL_TASKS:]):
            slots += await all_of(self._fill(task, 0, position) for position, task in some)
            self._require_calls(slots)
            # Before the rest are paid for.
            rewards = rewards_of((slot.trajectory for slot in slots), self.config.rules)
            required_threshold(self._least, rewards, *_ASKING)
            if all(given_reward(slot.trajectory) is None for slot in slots):
                break
        alarms = failure_alarms([failure for slot in slots for failure in slot.failures])
        alarms += self.services.judge.take_alarms() if self.services.judge else []
        alarms += self.services.take_alarms()
        for alarm in alarms:
            self.progress.warn(f"teacher: {alarm}")
        passing = await self._record()
        passed = [slot.trajectory for slot in slots if slot.trajectory.rollout.id in passing]
        self.progress.say(f"teacher: {describe_teacher(self.store.run()['teacher'])}")
        if not passed:
            raise RunError(
                "No rollout of the teacher passed. Mend the cause in any warning above, lower "
                "warm_start.min_reward, or choose another warm_start.model. Rollouts that got a "
                "reward are kept, so after mending the reward, start a new run with --run-dir."
            )
        transcripts = [t for each in passed for t in self._transcripts_of(each, faults)]
        await asyncio.to_thread(save_transcripts, self.store.run_dir / TEACHER_FILE, transcripts)
        return transcripts

    async def help_with(
        self, tasks: Mapping[int, Task], step: int
    ) -> tuple[dict[str, list[Transcript]], list[Alarm]]:
        """Runs these groups' tasks for as long as the budget lasts.

        Returns the transcripts of each task that passed, by its id, and what went wrong. A teacher
        that fails now costs the step only its lessons.
        """
        paid = self._paid_tasks()
        asked: dict[str, tuple[Task, int, int]] = {}
        for group, task in tasks.items():
            if task.id in paid or len(paid) < self._settings.max_tasks:
                asked.setdefault(task.id, (task, step, group))
                paid.add(task.id)
        if not asked:
            return {}, []
        self.progress.phase("teaching", len(asked))
        slots = await all_of(self._fill(*each) for each in asked.values())
        passed = await self._record()
        taught = {
            id_: self._transcripts_of(slot.trajectory, Faults())
            for id_, slot in zip(asked, slots, strict=True)
            if slot.trajectory.rollout.id in passed
        }
        await asyncio.to_thread(self._save_too, [t for each in taught.values() for t in each])
        failures = [
            each for slot in slots for each in slot.failures if each.blame is not Blame.MISS
        ]
        alarms = [
            replace(alarm, code=f"teacher_{alarm.code}", headline=f"teacher: {alarm.headline}")
            for alarm in failure_alarms(failures)
        ]
        return taught, alarms

    def _save_too(self, transcripts: list[Transcript]) -> None:
        path = self.store.run_dir / TEACHER_FILE
        saved = load_transcripts(path) if path.exists() else []
        known = {each.id for each in saved}
        if new := [each for each in transcripts if each.id not in known]:
            save_transcripts(path, saved + new)

    async def _record(self) -> set[str]:
        """Stores the teacher's tally, and returns the ids of the rollouts that pass."""
        latest = list(self._latest.values())
        passed = {each.rollout.id for each in self._passing(latest)}
        tasks = len(self._paid_tasks() | self._latest.keys())
        record = {"model": self._name, "tasks": tasks, "passed": len(passed)}
        record["lost"] = sum(not self.config.rules.counts(each) for each in latest)
        await self.store.set_run(teacher=record | tokens_of(self._paid.values()))
        return passed

    def _paid_tasks(self) -> set[str]:
        return {slot.task_id for each in self._paid.values() if (slot := each.rollout.slot)}

    async def _fill(self, task: Task, step: int, group: int) -> Filled:
        executor, judge = self.services.executor, self.services.judge
        place = Slot(task.id, "teacher", step, group, 0), Policy(self._name, 0)
        earlier = self._latest.get(task.id)
        stored = earlier if earlier and executor.rules.counts(earlier) else None
        model = None if stored else self._model
        filled = await executor.fill(task, self.config.eval_sampling, lambda: place, model, stored)
        trajectory = filled.trajectory
        is_unscored = given_reward(trajectory) is None and not executor.rules.failure(trajectory)
        if (
            judge
            and is_unscored
            and trajectory.turns
            and (verdicts := await judge.score([trajectory]))
        ):
            id_ = trajectory.rollout.id
            await self.store.add_score(id_, verdicts[0].score, asdict(verdicts[0]))
            filled = Filled(self.store.trajectory(id_), filled.failures)
        attempts = [*(self.store.trajectory(each.id) for each in filled.failures), trajectory]
        self._paid |= {each.rollout.id: each for each in attempts if each.turns}
        self._latest[task.id] = filled.trajectory
        self.progress.rollout_done()
        return filled

    def _require_calls(self, slots: list[Filled]) -> None:
        finished = [s.trajectory for s in slots if not self.config.rules.failure(s.trajectory)]
        if finished and not any(each.turns for each in finished):
            reasons = "".join(f" {alarm}" for alarm in self.services.take_alarms())
            raise UsageError(
                'warm_start.model = "production" has nothing to teach with, as the agent recorded '
                f"none of its model calls.{reasons} That takes `@rft_handler` and an adapter of "
                "rftkit 0.3.0 or newer. For any other agent, name the teacher's model, as in "
                '"openai/gpt-4.1".'
            )

    @property
    def _least(self) -> float | None:
        return self.config.min_reward(self._settings)

    def _passing(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        given, rules = self._settings.min_reward, self.config.rules
        least_score = PASSING_SCORE if given is None else given
        least_reward = pass_mark(self._least, rewards_of(trajectories, rules), *_ASKING)
        return [each for each in trajectories if passes(each, rules, least_reward, least_score)]

    def _transcripts_of(self, trajectory: Trajectory, faults: Faults) -> list[Transcript]:
        try:
            for turn in trajectory.turns:
                if reason := turn.request.get(UNREADABLE):
                    raise ValueError(reason)
            return from_trajectory(trajectory, given_reward(trajectory), faults)
        except ValueError as error:
            self.progress.warn(f"teacher: {trajectory.rollout.id} is skipped, as {error}.")
            return []
