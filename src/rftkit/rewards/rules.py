"""Who is to blame for a rollout that has no reward, and what each rollout is worth.

Training, validation, `eval`, `check` and the dashboard all ask here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from rftkit.records import Blame, Cause, FailedRollout, Failure, Task, Trajectory
from rftkit.sdk.outages import reads_as_outage
from rftkit.sdk.payload import OWN_PROVIDER

# ART squares rewards to scale advantages.
LARGEST_REWARD = 1e30

Returns = list[float]
"""For each turn, its own reward plus all later ones. The first is the rollout's whole reward."""


_OUT_OF_ROOM = (Cause.OUT_OF_TOKENS, Cause.CONTEXT_OVERFLOW)
OF_THE_ENVIRONMENT = (
    *(Cause.ENVIRONMENT_ERROR, Cause.DISPATCH_ERROR, Cause.WORKER_DIED, Cause.UPSTREAM_ERROR),
    *(Cause.TIMEOUT, Cause.CANCELLED, Cause.INTERRUPTED),
)


@dataclass(frozen=True, slots=True)
class RewardRules:
    """The settings that turn rollouts into rewards, which each step and validation records.

    `judge_weight` is the judge's share beside an agent's reward, and None without a judge.
    """

    per_turn: bool = False
    error_reward: float | None = None
    judge_weight: float | None = None
    on_error: Literal["miss", "retry"] = "miss"

    def failure(self, trajectory: Trajectory) -> Failure | None:
        """Why this rollout has no reward of its own, whatever its agent said."""
        rollout, turns = trajectory.rollout, len(trajectory.turns)
        rewards = rollout.rewards or []
        if rollout.failure:
            return rollout.failure
        # Production may be an agent that records none of its calls.
        if not turns and rollout.answered_by not in OWN_PROVIDER:
            return Failure(Cause.NO_MODEL_CALL, "The agent finished without calling the policy.")
        if not rewards and self.judge_weight is None:
            return Failure(Cause.NO_REWARD, "The agent finished without reporting a reward.")
        if sum(map(abs, rewards)) > LARGEST_REWARD:
            return Failure(Cause.INVALID_REWARD, f"A reward is larger than {LARGEST_REWARD:g}.")
        if self.per_turn and turns and len(rewards) not in (0, 1, turns):
            return Failure(
                Cause.INVALID_REWARD,
                f"The agent gave {len(rewards)} rewards for {turns} turns. With "
                'train.advantage = "per_turn", give one reward, or one for each model call.',
            )
        return None

    def blame(self, trajectory: Trajectory) -> Blame | None:
        """Whose fault a rollout's failure was, or None if it finished."""
        failure = self.failure(trajectory)
        if failure is None:
            return None
        if self._is_environments(failure):
            return Blame.ENVIRONMENT
        crashed = failure.cause is Cause.AGENT_ERROR and self.on_error == "miss"
        missed = trajectory.turns and (crashed or failure.cause in _OUT_OF_ROOM)
        return Blame.MISS if missed else Blame.OTHER

    def failed(self, trajectory: Trajectory, task: Task) -> FailedRollout | None:
        """The record of a rollout's failure, or None if it finished."""
        failure, blame = self.failure(trajectory), self.blame(trajectory)
        if failure is None or blame is None:
            return None
        return FailedRollout(trajectory.rollout.id, task, failure.cause, failure.error, blame)

    def counts(self, trajectory: Trajectory) -> bool:
        """Whether this rollout takes a place in its group: it finished, or it is a miss."""
        return self.blame(trajectory) in (None, Blame.MISS)

    def failure_without_reward(self, last_call: Failure | None) -> Failure | None:
        """What to record when an agent returns no reward after a call that went as `last_call`."""
        if last_call is None or last_call.cause not in _OUT_OF_ROOM:
            return None
        # With a judge no reward is due, and a reply that was cut short can still be read.
        judged = self.judge_weight is not None and last_call.cause is Cause.OUT_OF_TOKENS
        return None if judged else last_call

    def miss_reward(self, earned: Iterable[float]) -> float:
        """What a miss gets beside rollouts that earned these, which is never more than any."""
        return min([self.error_reward or 0.0, *earned])

    def returns(self, group: Sequence[Trajectory]) -> list[Returns | None]:
        """The returns of each rollout of one task, and None for a rollout that is left out."""
        own = [self.earned(trajectory) for trajectory in group]
        earned = [returns for returns in own if returns]
        return [
            returns or (self._missed(each, earned) if self.blame(each) is Blame.MISS else None)
            for each, returns in zip(group, own, strict=True)
        ]

    def earned(self, trajectory: Trajectory) -> Returns | None:
        """The returns from a rollout's own rewards and its judge's score, if it has those."""
        if self.failure(trajectory):
            return None
        given, score = trajectory.rollout.rewards or [], trajectory.rollout.score
        share = 0.0 if self.judge_weight is None else self.judge_weight if given else 1.0
        if share and score is None:
            return None
        if not (self.per_turn and len(given) == len(trajectory.turns)):
            given = [0.0] * (len(trajectory.turns) - 1) + [sum(given)]
        rewards = [(1 - share) * reward for reward in given]
        rewards[-1] += share * (score or 0)
        return list(accumulate(reversed(rewards)))[::-1]

    def _is_environments(self, failure: Failure) -> bool:
        # A stored rollout may be older than the cause `environment_error`.
        unclassified = failure.cause is Cause.AGENT_ERROR and reads_as_outage(failure.error)
        return unclassified or failure.cause in OF_THE_ENVIRONMENT

    def _missed(self, trajectory: Trajectory, earned: list[Returns]) -> Returns | None:
        return [self.miss_reward(rivals) for rivals in self._rivals(trajectory, earned)]

    def _rivals(self, trajectory: Trajectory, earned: list[Returns]) -> list[list[float]]:
        """For each turn of a rollout, the returns that it is compared with."""
        # Turn by turn, because the lowest total could be the best return of a later turn.
        turns = [turn if self.per_turn else 0 for turn in range(len(trajectory.turns))]
        return [[each[turn] for each in earned if turn < len(each)] for turn in turns]
