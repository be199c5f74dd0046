"""Measures a policy on the held-out tasks, through the same agent that trains it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from rftkit.errors import RunError
from rftkit.rewards.judge import Judge
from rftkit.store import Eval, Policy, Slot, Store, Task, Trajectory
from rftkit.training.concurrency import all_of
from rftkit.training.config import Config
from rftkit.training.executor import Executor, Filled
from rftkit.training.failures import count_by_cause, explain


@dataclass(frozen=True)
class Validator:
    config: Config
    tasks: Sequence[Task]
    executor: Executor
    store: Store
    judge: Judge | None
    on_rollout: Callable[[], None]

    async def validate(self, step: int, policy: Policy) -> Eval:
        await self.store.add_tasks(self.tasks)
        samples, kept = self.config.eval.samples, self._finished(step)
        slots = await all_of(
            self._fill(task, Slot(task.id, "validation", step, group, index), policy, kept)
            for group, task in enumerate(self.tasks)
            for index in range(samples)
        )
        trajectories = [slot.trajectory for slot in slots]
        failures = {id_: failure for slot in slots for id_, failure in slot.failures.items()}
        if not any(map(self.executor.rules.counts, trajectories)):
            raise RunError("\n".join(["No validation rollout finished.", *explain(failures)]))
        result = Eval(step, policy.step, None, None, len(self.tasks), count_by_cause(failures))
        if self.judge and not any(t.rollout.rewards for t in trajectories):
            return await self._against_base(result, trajectories, self.judge)
        return self._by_reward(result, trajectories)

    async def _fill(
        self, task: Task, slot: Slot, policy: Policy, kept: dict[tuple[int, int], Trajectory]
    ) -> Filled:
        if earlier := kept.get((slot.group, slot.index)):
            filled = Filled(earlier, {})
        else:
            sampling = self.config.eval_sampling
            filled = await self.executor.fill(task, sampling, lambda: (slot, policy))
        self.on_rollout()
        return filled

    def _finished(self, step: int) -> dict[tuple[int, int], Trajectory]:
        found = (
            self.store.trajectory(r.id) for r in self.store.rollouts(split="validation", step=step)
        )
        return {
            (slot.group, slot.index): trajectory
            for trajectory in found
            if (slot := trajectory.rollout.slot) and self.executor.rules.counts(trajectory)
        }

    def _by_reward(self, result: Eval, trajectories: list[Trajectory]) -> Eval:
        """By the agent's own rewards: a judge's scores are relative, and show no progress."""
        rules = replace(self.executor.rules, judge_weight=None)
        rewards = rules.rewards(trajectories)
        totals = [sum(each) for each in rewards if each]
        threshold = self.config.eval.success_threshold
        # A failure that the model caused is a miss, even where the lowest reward would pass.
        passes = [
            not rules.failure(trajectory) and sum(each or ()) >= threshold
            for trajectory, each in zip(trajectories, rewards, strict=True)
            if rules.counts(trajectory)
        ]
        return replace(result, reward_mean=_mean(totals), pass_at_1=_mean(passes))

    async def _against_base(
        self, result: Eval, trajectories: list[Trajectory], judge: Judge
    ) -> Eval:
        base = self._finished(0)
        verdicts = await all_of(
            judge.compare(trajectory, base[slot.group, slot.index])
            for trajectory in trajectories
            if (slot := trajectory.rollout.slot)
            and (slot.group, slot.index) in base
            and self.executor.rules.counts(trajectory)
        )
        win_rate = _mean([verdict for verdict in verdicts if verdict is not None])
        return result if win_rate is None else replace(result, metrics={"win_rate": win_rate})


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
