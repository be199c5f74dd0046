"""How many rollouts a group gets: all at once, or with `train.adaptive_groups` in rounds."""

from collections.abc import Sequence
from statistics import fmean

from rftkit.config.schema import Config
from rftkit.records import Trajectory
from rftkit.rewards.groups import FIRST_ROUND, in_first_round, score_group
from rftkit.rewards.success import reaches, threshold_for
from rftkit.training.batch import Batch


class Rounds:
    """`sizes` are a group's after each round. It follows from rewards alone where a group stops."""

    def __init__(self, config: Config) -> None:
        most = config.train.group_size
        self.sizes = [FIRST_ROUND if config.train.has_adaptive_groups else most]
        while self.sizes[-1] < most:
            self.sizes.append(min(most, 2 * self.sizes[-1]))
        self._rules, self._threshold = config.rules, config.eval.success_threshold

    def are_enough(self, trajectories: Sequence[Trajectory]) -> bool:
        """Whether these have signal, or all succeed.

        A group that fails goes on: its rare success is the only way to learn a new kind of answer.
        So does one that needs the judge, which scores a group once and whole, and one whose
        rewards are on a scale where success is not known.
        """
        if len(self.sizes) == 1:
            return True
        group = score_group(0, trajectories, self._rules)
        finished = (each.rollout for each in trajectories if not self._rules.failure(each))
        if self._rules.judge_weight or not all(each.rewards for each in finished):
            return False
        rewards = group.rewards.values()
        threshold = threshold_for(self._threshold, rewards)
        is_flat = group.outcome == "flat"
        is_solved = is_flat and threshold is not None and reaches(min(rewards), threshold)
        return group.outcome == "trained" or (is_solved and not group.misses)

    def reward_mean(self, batch: Batch) -> float | None:
        """That of the first round. Later ones run only on hard tasks, and would bias it."""
        rewards = [
            group.credits[each.rollout.id].reward
            for group in batch.groups
            for each in group.scored
            if in_first_round(each, self.sizes[0])
        ]
        return fmean(rewards) if rewards else None
