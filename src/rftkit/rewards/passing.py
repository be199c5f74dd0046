"""Whether a rollout is good enough to be imitated."""

from rftkit.records import Trajectory
from rftkit.rewards.rules import RewardRules
from rftkit.rewards.success import reaches

PASSING_SCORE = 0.7
"""Of a judge's, which runs from 0 to 1 and seldom reaches the top."""


def passes(
    trajectory: Trajectory,
    rules: RewardRules,
    least_reward: float,
    least_score: float = PASSING_SCORE,
) -> bool:
    """By the agent's reward or, if it gives none, by the judge's score."""
    reward = given_reward(trajectory)
    least = least_reward if trajectory.rollout.rewards else least_score
    return reward is not None and reaches(reward, least) and not rules.failure(trajectory)


def given_reward(trajectory: Trajectory) -> float | None:
    rollout = trajectory.rollout
    return sum(rollout.rewards) if rollout.rewards else rollout.score
