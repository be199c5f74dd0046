"""Pure functions from finished rollouts to rewards, and from rewards to groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from rftkit.store import Cause, Failure, GroupOutcome, Trajectory
from rftkit.store.groups import Group, Member

# ART squares rewards to scale advantages, and treats a smaller difference than this as none.
_LARGEST_REWARD = 1e30
_SMALLEST_GAP = 1e-12


@dataclass(frozen=True, slots=True)
class Rules:
    """`judge_weight` is the judge's share beside an agent's reward, and None without a judge."""

    per_turn: bool = False
    error_reward: float | None = None
    judge_weight: float | None = None

    def failure(self, trajectory: Trajectory) -> Failure | None:
        """Why this rollout has no reward of its own, whatever its agent said."""
        rollout, turns = trajectory.rollout, len(trajectory.turns)
        rewards = rollout.rewards or []
        if rollout.failure:
            return rollout.failure
        if not turns:
            return Failure(Cause.NO_MODEL_CALL, "The agent finished without calling the policy.")
        if not rewards and self.judge_weight is None:
            return Failure(Cause.NO_REWARD, "The agent finished without reporting a reward.")
        if sum(map(abs, rewards)) > _LARGEST_REWARD:
            return Failure(Cause.INVALID_REWARD, f"A reward is larger than {_LARGEST_REWARD:g}.")
        if self.per_turn and len(rewards) not in (0, 1, turns):
            return Failure(
                Cause.INVALID_REWARD,
                f"The agent gave {len(rewards)} rewards for {turns} turns. With "
                'train.advantage = "per_turn", give one reward, or one for each model call.',
            )
        return None

    def counts(self, trajectory: Trajectory) -> bool:
        """Whether this rollout takes a place in its group, with a reward or as a lesson."""
        failure = self.failure(trajectory)
        if failure is None:
            return True
        return bool(trajectory.turns) and (failure.cause.blames_model or self._penalised(failure))

    def rewards(self, trajectories: Sequence[Trajectory]) -> list[list[float] | None]:
        """A reward for each turn of each rollout; None for a rollout that is left out."""
        own = [self._own_rewards(trajectory) for trajectory in trajectories]
        earned = [rewards for rewards in own if rewards]
        for index, trajectory in enumerate(trajectories):
            if earned and self.failure(trajectory) and self.counts(trajectory):
                own[index] = own[index] or self._lowest(earned, trajectory)
        return own

    def _lowest(self, earned: list[list[float]], trajectory: Trajectory) -> list[float]:
        if not self.per_turn:
            return _at_the_end(min(map(sum, earned)), trajectory)
        # The lowest total, paid at the end, could be the best return of a later turn.
        returns = list(map(_returns_to_go, earned))
        lowest = [
            min((each[turn] for each in returns if turn < len(each)), default=0.0)
            for turn in range(len(trajectory.turns))
        ]
        return [now - later for now, later in pairwise([*lowest, 0.0])]

    def _penalised(self, failure: Failure) -> bool:
        return self.error_reward is not None and failure.cause is Cause.AGENT_ERROR

    def _own_rewards(self, trajectory: Trajectory) -> list[float] | None:
        if failure := self.failure(trajectory):
            if self.error_reward is not None and self._penalised(failure) and trajectory.turns:
                return _at_the_end(self.error_reward, trajectory)
            return None
        given, score = trajectory.rollout.rewards or [], trajectory.rollout.score
        share = 0.0 if self.judge_weight is None else self.judge_weight if given else 1.0
        if share and score is None:
            return None
        if not (self.per_turn and len(given) == len(trajectory.turns)):
            given = _at_the_end(sum(given), trajectory)
        rewards = [(1 - share) * reward for reward in given]
        rewards[-1] += share * (score or 0)
        return rewards


def _at_the_end(reward: float, trajectory: Trajectory) -> list[float]:
    return [0.0] * (len(trajectory.turns) - 1) + [reward]


def _returns_to_go(rewards: list[float]) -> list[float]:
    return list(accumulate(reversed(rewards)))[::-1]


@dataclass(frozen=True, slots=True)
class Comparison:
    """One task's rollouts. `totals` has the reward of each that counts, by rollout id."""

    totals: dict[str, float]
    groups: list[Group]

    @property
    def outcome(self) -> GroupOutcome:
        if self.groups:
            return "trained"
        return "flat" if len(self.totals) > 1 else "failed"


def compare(trajectories: Sequence[Trajectory], rules: Rules) -> Comparison:
    """The groups that have something to teach: one for the task, or one for each turn index."""
    pairs = zip(trajectories, rules.rewards(trajectories), strict=True)
    scored = [(trajectory, rewards) for trajectory, rewards in pairs if rewards]
    groups: list[Group] = [[Member(t.turns, sum(rewards)) for t, rewards in scored]]
    if rules.per_turn:
        groups = [[] for _ in range(max((len(t.turns) for t, _ in scored), default=0))]
        for trajectory, rewards in scored:
            returns = _returns_to_go(rewards)
            for group, turn, to_go in zip(groups, trajectory.turns, returns, strict=False):
                group.append(Member([turn], to_go))
    totals = {trajectory.rollout.id: sum(rewards) for trajectory, rewards in scored}
    return Comparison(totals, [group for group in groups if _has_signal(group)])


def _has_signal(group: Group) -> bool:
    """A difference that is only rounding would be scaled up to a whole advantage."""
    return not all(
        math.isclose(member.reward, group[0].reward, rel_tol=_SMALLEST_GAP, abs_tol=_SMALLEST_GAP)
        for member in group
    )
