"""Measures a policy on the held-out tasks, through the same agent that trains it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count, filterfalse
from math import fsum
from statistics import fmean
from typing import NamedTuple

from rftkit.concurrency import all_of
from rftkit.config.schema import Config
from rftkit.errors import RunError
from rftkit.evaluation.scoring import (
    Outcome,
    Place,
    Samples,
    floor_of,
    needs_judge,
    outcomes_of,
    passes_of,
    samples_of,
)
from rftkit.records import Eval, FailedRollout, Json, Policy, Slot, Task, Trajectory
from rftkit.rewards.judge.judge import Judge, Preference
from rftkit.rewards.rules import RewardRules
from rftkit.rewards.success import USUAL_TOP, threshold_for
from rftkit.rollouts import agent_metrics
from rftkit.rollouts.executor import Executor, Filled
from rftkit.rollouts.failures import count_failures, explained
from rftkit.rollouts.reuse import reusable, reusable_among
from rftkit.store import Store
from rftkit.tasks.splits import digest_of

# These change how fast a backend answers, and not what.
_NOT_SAMPLED_BY = {"threads", "memory_gb", "timeout"}
_A_FAILURE = "A rollout that fails loses to one that finishes, so the judge was not asked."


def conditions_of(config: Config, agent_identity: str) -> str:
    """A digest of all but the weights and the task that a validation rollout depends on."""
    backend = config.backend.model_dump(exclude=_NOT_SAMPLED_BY)
    return digest_of([agent_identity, asdict(config.eval_sampling), backend])


@dataclass(frozen=True)
class Validator:
    """Runs the validation tasks under one policy at a time, and scores them."""

    config: Config
    tasks: Sequence[Task]
    executor: Executor
    store: Store
    judge: Judge | None
    on_rollout: Callable[[], None]
    conditions: str

    async def validate(self, step: int, policy: Policy) -> tuple[Eval, list[FailedRollout]]:
        """Measures `policy`. Returns the result, and every attempt that failed."""
        samples, failed = await self.sample(step, policy)
        if not samples:
            raise RunError(explained("No validation rollout finished.", failed))
        rules, scored = self.config.rules, set(samples)
        metrics, metric_rollouts = agent_metrics.averaged(samples.values())
        reward, success, unscored, ranking = None, None, 0, {}
        if self.judge and needs_judge(samples.values(), rules):
            won, unscored, verdicts = await wins(samples, self._finished(0), self.judge, rules)
            ids = [samples[place].rollout.id for place in won]
            await all_of(self.store.add_score(id_, None, verdicts[id_]) for id_ in ids)
            scored = set(won)
            if won:
                reward = metrics["win_rate"] = fmean(won.values())
        else:
            # The base model's rewards count towards the floor, so that steps can be compared.
            floor = floor_of([*samples.values(), *self._counted(0).values()], rules)
            threshold = await self.count_successes_again()
            if outcomes := outcomes_of(samples, floor, rules, threshold):
                reward = fmean(each.reward for each in outcomes.values())
                success = _success(outcomes)
            ranking = self._ranking(samples)
        figures = step, policy.step, reward, success, len(self.tasks)
        counts = count_failures(failed, unscored)
        result = Eval(
            *figures,
            metrics=metrics,
            rules=asdict(rules),
            ranking=ranking,
            metric_rollouts=metric_rollouts,
            lost=len(self.tasks) - len({task for task, _ in scored}),
            conditions=self.conditions,
            **counts,
        )
        return result, failed

    async def sample(self, step: int, policy: Policy) -> tuple[Samples, list[FailedRollout]]:
        """Runs every task. Returns the rollouts that count, and every attempt that failed."""
        await self.store.add_tasks(self.tasks)
        kept = reusable_among(self._finished(step).items(), reusable(self.store, self.config.rules))
        slots = await all_of(
            self._fill(task, Slot(task.id, "validation", step, group, index), policy, kept)
            for group, task in zip(self._positions(), self.tasks, strict=True)
            for index in range(self.config.eval.samples)
        )
        failures = [failure for slot in slots for failure in slot.failures]
        return samples_of((slot.trajectory for slot in slots), self.config.rules), failures

    def _positions(self) -> list[int]:
        """Each task keeps the place that it first had, even once a replay has lost others."""
        first = self.store.rollouts(split="validation", step=0)
        known = {each.slot.task_id: each.slot.group for each in first if each.slot}
        free = filterfalse(set(known.values()).__contains__, count())
        return [known[task.id] if task.id in known else next(free) for task in self.tasks]

    async def _fill(self, task: Task, slot: Slot, policy: Policy, kept: Samples) -> Filled:
        sampling, stored = self.config.eval_sampling, kept.get((slot.group, slot.index))
        filled = await self.executor.fill(task, sampling, lambda: (slot, policy), stored=stored)
        self.on_rollout()
        return filled

    async def rank_again(self) -> None:
        """Make validations that went by other rules comparable with those to come."""
        rules = asdict(self.config.rules)
        if self.store.run().get("ranked_by") == rules:
            return
        for each in self.store.evals():
            if "win_rate" not in each.metrics:
                ranking = self._ranking(self._counted(each.step))
                await self.store.add_eval(replace(each, ranking=ranking))
        await self.store.set_run(ranked_by=rules)

    async def count_successes_again(self) -> float | None:
        """Brings earlier validations in line with what succeeds now, and returns that reward."""
        threshold = threshold_for(self.config.eval.success_threshold, self.rewards_seen())
        if self.store.run().get("success_threshold", USUAL_TOP) != threshold:
            for each in self.store.evals():
                if "win_rate" not in each.metrics:
                    samples = self._counted(each.step)
                    outcomes = outcomes_of(samples, 0, self.config.rules, threshold)
                    await self.store.add_eval(replace(each, pass_at_1=_success(outcomes)))
            await self.store.set_run(success_threshold=threshold)
        return threshold

    def rewards_seen(self) -> list[float]:
        """Those of all the run's validations, which show the rewards' scale."""
        rollouts = self.store.rollouts(split="validation")
        return [sum(each.rewards) for each in rollouts if each.rewards and not each.failure]

    def _ranking(self, samples: Samples) -> dict[str, float]:
        rules = self.config.rules
        floor = floor_of(samples.values(), rules)
        outcomes = outcomes_of(samples, floor, rules, threshold=None)
        earned = [each.reward for at, each in outcomes.items() if not rules.failure(samples[at])]
        counts = {"finished": len(earned), "missed": len(outcomes) - len(earned)}
        return {**counts, "earned": fsum(earned), "floor": floor} if outcomes else {}

    def _finished(self, step: int) -> Samples:
        rollouts = self.store.rollouts(split="validation", step=step)
        return samples_of((self.store.trajectory(each.id) for each in rollouts), self.config.rules)

    def _counted(self, step: int) -> Samples:
        """As `_finished` but without reading any turn, which is enough to work out rewards."""
        return samples_of(self.store.queries().counted("validation", step), self.config.rules)


def _success(outcomes: dict[Place, Outcome]) -> float | None:
    passes = passes_of(outcomes)
    return fmean(passes.values()) if passes else None


def earned_nothing(evaluation: Eval) -> bool:
    return evaluation.ranking.get("finished") == 0


class Wins(NamedTuple):
    """`shares` has 1, 0.5 or 0 for each sample that the judge did not leave `unscored`.

    `verdicts` has the `win` and the `explanation` of each rollout of either side, by its id.
    """

    shares: dict[Place, float]
    unscored: int
    verdicts: dict[str, Json]


async def wins(samples: Samples, base: Samples, judge: Judge, rules: RewardRules) -> Wins:
    """Compares each sample with the one of `base` at the same place."""

    async def against_base(ours: Trajectory, theirs: Trajectory) -> Preference | None:
        we_failed, they_failed = bool(rules.failure(ours)), bool(rules.failure(theirs))
        if we_failed or they_failed:
            return Preference(0.5 + (they_failed - we_failed) / 2, _A_FAILURE, _A_FAILURE)
        return await judge.compare(ours, theirs)

    places = [place for place in samples if place in base]
    found = await all_of(against_base(samples[place], base[place]) for place in places)
    won, verdicts = {}, {}
    for place, each in zip(places, found, strict=True):
        if each:
            won[place] = each.win
            verdicts[base[place].rollout.id] = {"win": 1 - each.win, "explanation": each.of_second}
            verdicts[samples[place].rollout.id] = {"win": each.win, "explanation": each.of_first}
    unscored = len(places) - len(won)
    # What is left would be mostly the ties that needed no judge.
    if unscored > len(won):
        raise RunError(
            "\n".join(
                [
                    f"The judge could not compare {unscored} of {len(places)} validation rollouts "
                    "with the base model's.",
                    *map(str, judge.take_alarms()),
                    "Once that is mended, run the same command again.",
                ]
            )
        )
    return Wins(won, unscored, verdicts)
