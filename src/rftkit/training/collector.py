"""Keeps groups of rollouts running ahead of the learner, and hands them over a batch at a time.

A group launched during step `s` is due by step `s + max_staleness`. Finished groups are taken first
and slow ones carry over, but a step waits for any group that would otherwise miss its due step. So
no group is ever dropped for being slow, and long rollouts are trained on as often as short ones.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict, dataclass, replace

from rftkit.concurrency import all_of
from rftkit.config.schema import Config
from rftkit.errors import RunError
from rftkit.records import Cause, Group, Policy, Slot, Task, Trajectory
from rftkit.rewards.groups import score_group
from rftkit.rewards.judge.judge import Judge
from rftkit.rollouts.executor import Executor, Filled
from rftkit.rollouts.reuse import reusable
from rftkit.store import Store
from rftkit.training.batch import Batch
from rftkit.training.rounds import Rounds
from rftkit.training.schedule import Schedule
from rftkit.transcripts.withdrawals import Withdrawals


@dataclass(frozen=True, slots=True, eq=False)
class _Running:
    """A group that has been launched, and the last step that may train on it."""

    number: int
    due: int
    work: asyncio.Task[Group]


class Collector:
    """Launches groups in the schedule's order, and scores each as soon as it has finished.

    `step` is the step being collected for, and `policy` serves the rollouts that start now.
    """

    step: int
    policy: Policy

    def __init__(
        self,
        config: Config,
        schedule: Schedule,
        executor: Executor,
        store: Store,
        judge: Judge | None,
        consumed: Iterable[int],
        on_rollout: Callable[[], None],
    ) -> None:
        self._settings, self._sampling = config.train, config.train_sampling
        self._schedule, self._executor, self._store = schedule, executor, store
        self._judge, self._on_rollout = judge, on_rollout
        numbers = itertools.count() if schedule.groups is None else range(schedule.groups)
        self._numbers = itertools.filterfalse(set(consumed).__contains__, numbers)
        self._running: list[_Running] = []
        self._finished: set[_Running] = set()
        self._changed = asyncio.Event()
        self._broken: _Running | None = None
        self._with_judge = 0
        self._is_reusable = reusable(store, executor.rules)
        self._too_long: set[str] = set()
        self._rounds = Rounds(config)
        self._withdrawals = None
        if source := config.tasks.transcripts:
            self._withdrawals = Withdrawals(source, config.root, config.min_reward(config.tasks))

    async def take(
        self, count: int, later_steps: int, on_scoring: Callable[[], Awaitable[None]] | None = None
    ) -> Batch:
        """`count` groups for this step, or fewer once the tasks have run out.

        `on_scoring` is called once there is only the judge left to wait for.
        """
        ahead = min(later_steps, self._settings.max_staleness) * self._settings.groups_per_step
        for number in itertools.islice(self._numbers, max(0, count + ahead - len(self._running))):
            self._launch(number)
        self._running.sort(key=lambda group: (group.due, group.number))
        while (batch := self._ready(min(count, len(self._running)))) is None:
            self._changed.clear()
            if on_scoring and 0 < self._with_judge == len(self._running) - len(self._finished):
                await on_scoring()
                on_scoring = None
            await self._changed.wait()
        self._finished.difference_update(batch)
        self._running = self._without(batch)
        return Batch([group.work.result() for group in batch])

    async def close(self) -> None:
        for group in self._running:
            group.work.cancel()
        await asyncio.gather(*(group.work for group in self._running), return_exceptions=True)

    def _ready(self, count: int) -> list[_Running] | None:
        if self._broken:
            self._broken.work.result()  # a full disk or a refused key need not wait for the batch
        if len(self._finished) < count:
            return None
        batch = [group for group in self._running if group in self._finished][:count]
        in_time = all(self._step_for(n) < group.due for n, group in enumerate(self._without(batch)))
        return batch if in_time or batch == self._running[:count] else None

    def _without(self, batch: list[_Running]) -> list[_Running]:
        return list(itertools.filterfalse(set(batch).__contains__, self._running))

    def _step_for(self, position: int) -> int:
        """The step that will take a group with `position` others before it."""
        return self.step + position // self._settings.groups_per_step

    def _launch(self, number: int) -> None:
        staleness = self._settings.max_staleness
        kept = self._reusable(number, self._step_for(len(self._running)) - staleness)
        oldest = min(
            (t.rollout.slot.step for t in kept.values() if t.rollout.slot), default=self.step
        )
        work = asyncio.create_task(self._collect(number, kept))
        group = _Running(number, oldest + staleness, work)
        self._running.append(group)
        work.add_done_callback(lambda _: self._ended(group))

    def _ended(self, group: _Running) -> None:
        if group.work.cancelled() or group.work.exception():
            self._broken = self._broken or group
        self._finished.add(group)
        self._changed.set()

    def _reusable(self, number: int, oldest_step: int) -> dict[int, Trajectory]:
        """Rollouts of this group that an earlier process finished, if they are still fresh."""
        kept = {}
        for rollout in self._store.rollouts(split="train", group=number):
            slot = rollout.slot
            if slot and slot.step >= oldest_step and slot.task_id == self._schedule.task(number).id:
                trajectory = self._store.trajectory(rollout.id)
                if self._is_reusable(trajectory):
                    kept[slot.index] = trajectory
        return kept

    async def _collect(self, number: int, kept: dict[int, Trajectory]) -> Group:
        task = await self._task_of(number)
        if task is not self._schedule.task(number):
            kept = {}
        await self._store.add_tasks([task])
        slots = await self._fill_group(task, number, kept)
        trajectories = [slot.trajectory for slot in slots]
        judged = await self._judged(trajectories)
        failures = [failure for slot in slots for failure in slot.failures]
        if judged is None:
            return Group(number, trajectories, failures=failures, unscored=True)
        return replace(score_group(number, judged, self._executor.rules), failures=failures)

    async def _task_of(self, number: int) -> Task:
        """The schedule's task, or the next one if this replays a call that has been withdrawn."""
        if self._withdrawals is None:
            return self._schedule.task(number)
        for task in self._schedule.tasks_from(number):
            if not await asyncio.to_thread(self._withdrawals.among, [task.row["transcript"]]):
                return task
        raise RunError(
            "Every call that this run replays has been deleted or rated low, so the run has "
            "stopped. Start a new run with --run-dir."
        )

    async def _fill_group(
        self, task: Task, number: int, kept: dict[int, Trajectory]
    ) -> list[Filled]:
        async def fill(indexes: range) -> list[Filled]:
            return await all_of(self._fill(task, number, n, kept.get(n)) for n in indexes)

        # One rollout is enough to learn that a prompt still does not fit.
        slots = await fill(range(task.id in self._too_long))
        if not any(map(_is_too_long, slots)):
            for size in self._rounds.sizes:
                slots += await fill(range(len(slots), size))
                if self._rounds.are_enough([slot.trajectory for slot in slots]):
                    break
        for _ in range(len(slots), self._settings.group_size):
            self._on_rollout()
        (self._too_long.add if all(map(_is_too_long, slots)) else self._too_long.discard)(task.id)
        return slots

    async def _fill(self, task: Task, number: int, index: int, kept: Trajectory | None) -> Filled:
        def place() -> tuple[Slot, Policy]:
            return Slot(task.id, "train", self.step, number, index), self.policy

        filled = await self._executor.fill(task, self._sampling, place, stored=kept)
        self._on_rollout()
        return filled

    async def _judged(self, trajectories: list[Trajectory]) -> list[Trajectory] | None:
        finished = [t for t in trajectories if not self._executor.rules.failure(t)]
        # Scores are relative, so a group is judged whole or not at all.
        if self._judge is None or all(t.rollout.score is not None for t in finished):
            return trajectories
        if self._executor.rules.judge_weight == 0 and all(t.rollout.rewards for t in finished):
            return trajectories  # Its scores would be paid for and count for nothing.
        self._with_judge += 1
        self._changed.set()
        try:
            verdicts = await self._judge.score(finished)
        finally:
            self._with_judge -= 1
        if verdicts is None:
            return None
        await all_of(
            self._store.add_score(trajectory.rollout.id, verdict.score, asdict(verdict))
            for trajectory, verdict in zip(finished, verdicts, strict=True)
        )
        return [replace(t, rollout=self._store.rollout(t.rollout.id)) for t in trajectories]


def _is_too_long(slot: Filled) -> bool:
    return any(failure.cause is Cause.PROMPT_TOO_LONG for failure in slot.failures)
