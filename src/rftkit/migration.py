"""Gives a run of an earlier release what runs now store: the credit of each rollout, and rules.

Resuming stores them, once. A reader leaves the folder as it is, and has them worked out here.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rftkit.records import Cause, Credit, Failure, Json, Step, Trajectory
from rftkit.rewards.groups import score_group
from rftkit.rewards.rules import OF_THE_ENVIRONMENT, Returns, RewardRules
from rftkit.rollouts.reuse import discard_misses
from rftkit.store import Store


async def migrate(store: Store) -> None:
    """Call it before the run's record takes a new config, which may have other rules."""
    record, queries = store.run(), store.queries()
    lacking = queries.groups_without_credit()
    for step in store.steps():
        credits: dict[str, Credit] = {}
        for number in lacking.intersection(step.groups):
            credits |= credits_of(step, queries.counted("train", group=number))
        if credits:
            await store.add_step(step, credits)
    for evaluation in store.evals():
        if not evaluation.rules:
            await store.add_eval(replace(evaluation, rules=_first_rules(record["config"])))
    if "identity" in record and "prompt_format" not in record:
        # 0.1.0 would have retried some of its failures, and misnamed others.
        await discard_misses(store)


def credits_of(step: Step, attempts: Iterable[Trajectory]) -> dict[str, Credit]:
    """By rollout id, what `step` gave those of one group's attempts that it consumed."""
    consumed = [each for each in attempts if each.rollout.consumed]
    stored = {each.rollout.id: each.rollout.credit for each in consumed if each.rollout.credit}
    return stored or score_group(0, consumed, recorded_rules(step.rules)).credits


def recorded_rules(rules: Json, config: Json | None = None) -> RewardRules:
    """The `rules` of a step or validation. One of 0.1.0's validations has only the `config`."""
    rules = rules or _first_rules(config or {})
    if "on_error" in rules:
        return RewardRules(**rules)
    is_penalised = rules.get("error_reward") is not None
    return _FirstRelease(**rules, on_error="miss" if is_penalised else "retry")


def configured_rules(config: Json) -> RewardRules:
    """The rules of a stored config."""
    rules = _first_rules(config)
    if on_error := config.get("agent", {}).get("on_error"):
        rules["on_error"] = on_error
    return recorded_rules(rules)


def _first_rules(config: Json) -> Json:
    return {
        "per_turn": config.get("train", {}).get("advantage") == "per_turn",
        "error_reward": config.get("agent", {}).get("error_reward"),
        "judge_weight": (config.get("judge") or {}).get("weight"),
    }


@dataclass(frozen=True, slots=True)
class _FirstRelease(RewardRules):
    """The rules of 0.1.0, which had no `on_error`.

    An exception got exactly `error_reward`, and running out of room got the group's lowest.
    """

    def earned(self, trajectory: Trajectory) -> Returns | None:
        failure = self.failure(trajectory)
        if failure and failure.cause is Cause.AGENT_ERROR and self.counts(trajectory):
            return [self.error_reward or 0.0] * len(trajectory.turns)
        return RewardRules.earned(self, trajectory)

    def miss_reward(self, earned: Iterable[float]) -> float:
        return min([0.0, *earned])

    def _is_environments(self, failure: Failure) -> bool:
        return failure.cause in OF_THE_ENVIRONMENT

    def _missed(self, trajectory: Trajectory, earned: list[Returns]) -> Returns | None:
        lowest = [min(rivals, default=0.0) for rivals in self._rivals(trajectory, earned)]
        return lowest if earned else None
