"""Measures a policy on the held-out tasks, through the same agent that trains it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from rftkit.errors import RunError
from rftkit.rewards.groups import Rules
from rftkit.rewards.judge import Judge
from rftkit.rewards.validation import floor_of, reward_of
from rftkit.store import Eval, Failure, Policy, Slot, Store, Task, Trajectory
from rftkit.training.concurrency import all_of
from rftkit.training.config import Config
from rftkit.training.executor import Executor, Filled
from rftkit.training.failures import count_by_cause, explain

Place = tuple[int, int]
"""A task's position, and the number of a sample of it."""
Samples = dict[Place, Trajectory]


class Mark(NamedTuple):
    reward: float
    passed: bool


@dataclass(frozen=True)
class Validator:
    config: Config
    tasks: Sequence[Task]
    executor: Executor
    store: Store
    judge: Judge | None
    on_rollout: Callable[[], None]

    async def validate(self, step: int, policy: Policy) -> Eval:
        samples, failures = await self.sample(step, policy)
        if not samples:
            raise RunError("\n".join(["No validation rollout finished.", *explain(failures)]))
        result = Eval(step, policy.step, None, None, len(self.tasks), count_by_cause(failures))
        if self.judge and not has_rewards(samples):
            return await self._against_base(result, samples, self.judge)
        # The base model's rewards count towards the floor, so that steps can be compared.
        floor = floor_of([*samples.values(), *self._finished(0).values()], self.config.rules)
        if marked := marks(samples, floor, self.config).values():
            rewards, passes = zip(*marked, strict=True)
            return replace(result, reward_mean=fmean(rewards), pass_at_1=fmean(passes))
        return result

    async def sample(self, step: int, policy: Policy) -> tuple[Samples, dict[str, Failure]]:
        """The rollouts that count, and the failure of every attempt that had one."""
        await self.store.add_tasks(self.tasks)
        kept = self._finished(step)
        slots = await all_of(
            self._fill(task, Slot(task.id, "validation", step, group, index), policy, kept)
            for group, task in enumerate(self.tasks)
            for index in range(self.config.eval.samples)
        )
        failures = {id_: failure for slot in slots for id_, failure in slot.failures.items()}
        return self._counted(slot.trajectory for slot in slots), failures

    async def _fill(self, task: Task, slot: Slot, policy: Policy, kept: Samples) -> Filled:
        if earlier := kept.get((slot.group, slot.index)):
            failure = self.executor.rules.failure(earlier)
            filled = Filled(earlier, {earlier.rollout.id: failure} if failure else {})
        else:
            sampling = self.config.eval_sampling
            filled = await self.executor.fill(task, sampling, lambda: (slot, policy))
        self.on_rollout()
        return filled

    def _finished(self, step: int) -> Samples:
        rollouts = self.store.rollouts(split="validation", step=step)
        return self._counted(self.store.trajectory(rollout.id) for rollout in rollouts)

    def _counted(self, trajectories: Iterable[Trajectory]) -> Samples:
        return {
            (slot.group, slot.index): trajectory
            for trajectory in trajectories
            if (slot := trajectory.rollout.slot) and self.executor.rules.counts(trajectory)
        }

    async def _against_base(self, result: Eval, samples: Samples, judge: Judge) -> Eval:
        won, unscored = await wins(samples, self._finished(0), judge, self.executor.rules)
        if unscored:
            result = replace(result, failures={**result.failures, "unscored": unscored})
        if not won:
            return result
        rate = fmean(won.values())
        return replace(result, reward_mean=rate, metrics={"win_rate": rate})


def has_rewards(samples: Samples) -> bool:
    return any(trajectory.rollout.rewards for trajectory in samples.values())


def marks(samples: Samples, floor: float, config: Config) -> dict[Place, Mark]:
    rules, threshold = config.rules, config.eval.success_threshold
    return {
        place: Mark(reward, not rules.failure(trajectory) and reward >= threshold)
        for place, trajectory in samples.items()
        if (reward := reward_of(trajectory, floor, rules)) is not None
    }


async def wins(
    samples: Samples, base: Samples, judge: Judge, rules: Rules
) -> tuple[dict[Place, float], int]:
    """1, 0.5 or 0 for each sample against the base model's, and how many were left unscored."""

    async def duel(ours: Trajectory, theirs: Trajectory) -> float | None:
        we_failed, they_failed = bool(rules.failure(ours)), bool(rules.failure(theirs))
        if we_failed or they_failed:
            return 0.5 + (they_failed - we_failed) / 2
        return await judge.compare(ours, theirs)

    places = [place for place in samples if place in base]
    verdicts = await all_of(duel(samples[place], base[place]) for place in places)
    won = {place: v for place, v in zip(places, verdicts, strict=True) if v is not None}
    unscored = len(places) - len(won)
    # What is left would be mostly the ties that needed no judge.
    if unscored > len(won):
        raise RunError(
            "\n".join(
                [
                    f"The judge could not compare {unscored} of {len(places)} validation rollouts "
                    "with the base model's.",
                    *judge.take_warnings(),
                    "Once that is mended, run the same command again.",
                ]
            )
        )
    return won, unscored
