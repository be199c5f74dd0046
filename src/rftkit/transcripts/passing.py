"""Tells the transcripts that are good enough to learn from, by their rewards."""

from collections import Counter
from dataclasses import dataclass, field

from rftkit.records import Transcript


@dataclass
class RewardFilter:
    """`table` is the config's table that has `min_reward` and `require_reward`, for messages."""

    table: str
    least: float
    requires_reward: bool
    counts: Counter[str] = field(default_factory=Counter)

    def passes(self, transcript: Transcript) -> bool:
        if transcript.reward is None:
            self.counts["unrated"] += 1
            return not self.requires_reward
        self.counts["passed" if transcript.reward >= self.least else "low"] += 1
        return transcript.reward >= self.least

    def left_out(self) -> list[str]:
        low, unrated = self.counts["low"], self.counts["unrated"] * self.requires_reward
        return [
            *[f"{low:,} with a reward under {self.least:g} ({self.table}.min_reward)"] * bool(low),
            *[f"{unrated:,} with no reward ({self.table}.require_reward)"] * bool(unrated),
        ]

    def notice(self) -> str:
        """A warning if only some have a reward, as when few users give feedback."""
        unrated = self.counts["unrated"]
        if self.requires_reward or unrated in (0, self.counts.total()):
            return ""
        return (
            f"{unrated:,} of {self.counts.total():,} transcripts have no reward, and are taken as "
            f"good. To leave them out, set {self.table}.require_reward = true."
        )
