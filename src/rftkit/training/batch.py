"""The groups that one step learns from."""

from dataclasses import dataclass
from statistics import fmean

from rftkit.records import Comparison, Credit, FailedRollout, Group, Trajectory, Turn
from rftkit.rollouts import agent_metrics
from rftkit.rollouts.agent_metrics import Means
from rftkit.rollouts.failures import Counts, count_failures


@dataclass(frozen=True)
class Batch:
    """Scored groups, with what they hold between them."""

    groups: list[Group]

    def __add__(self, other: "Batch") -> "Batch":
        return Batch(self.groups + other.groups)

    @property
    def flat(self) -> list[Group]:
        return [group for group in self.groups if group.outcome == "flat"]

    @property
    def comparisons(self) -> list[Comparison]:
        return [each for group in self.groups for each in group.comparisons]

    @property
    def trajectories(self) -> list[Trajectory]:
        return [each for group in self.groups for each in group.trajectories]

    @property
    def turns(self) -> list[Turn]:
        return [turn for each in self.trajectories for turn in each.turns]

    @property
    def failures(self) -> list[FailedRollout]:
        return [each for group in self.groups for each in group.failures]

    @property
    def credits(self) -> dict[str, Credit]:
        return {id_: credit for group in self.groups for id_, credit in group.credits.items()}

    @property
    def rewards(self) -> list[float]:
        return [credit.reward for credit in self.credits.values()]

    @property
    def reward_mean(self) -> float | None:
        return fmean(self.rewards) if self.rewards else None

    @property
    def has_earned(self) -> bool:
        """Whether any rollout has a reward of its own, and not just that of a miss."""
        return any(len(group.credits) > len(group.misses) for group in self.groups)

    def failure_counts(self) -> Counts:
        unscored = sum(len(group.trajectories) for group in self.groups if group.unscored)
        return count_failures(self.failures, unscored)

    def metric_means(self) -> Means:
        return agent_metrics.averaged(each for group in self.groups for each in group.scored)
