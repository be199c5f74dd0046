"""Measures a step's health: how often replies are cut off, tools fail, and so on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from rftkit.backends import Update
from rftkit.chat import formats
from rftkit.chat.tool_results import reads_as_failure
from rftkit.config.schema import Config
from rftkit.records import Blame, Cause, Step, Turn
from rftkit.rewards.success import threshold_for
from rftkit.training.batch import Batch

WORSE_BY = 0.15
"""The least rise in a rate that counts as getting worse."""
MOSTLY = 0.75
FEWEST_FAULTS = 3
_HIGH_RATE = 0.5
# In production a miss is a request that fails, so a smaller rise of them matters.
_LEAST_CLIMB = {"miss_rate": 0.08}
_EXAMPLES, _EXAMPLE_CHARS = 2, 160


@dataclass(frozen=True, slots=True)
class Share:
    """The cases of one fault, each as a short text, out of `total` that could have had it."""

    faulty: list[str]
    total: int

    @property
    def rate(self) -> float:
        return len(self.faulty) / self.total if self.total else 0.0

    def examples(self) -> str:
        return " and ".join(map(repr, list(dict.fromkeys(self.faulty))[:_EXAMPLES]))


@dataclass(frozen=True)
class Health:
    """All that an alarm may go by: a step's batch and update, the steps before, and the config."""

    batch: Batch
    update: Update
    earlier: Sequence[Step]
    config: Config
    lessons: int = 0

    @cached_property
    def shares(self) -> dict[str, Share]:
        """Each fault that has a rate, under the name of its metric."""
        turns = self.batch.turns
        cut = [_ending(turn) for turn in turns if turn.finish_reason == "length"]
        broken = [_ending(turn) for turn in turns if formats.has_malformed_call(turn.reply)]
        calls = sum(
            bool(turn.reply.get("tool_calls") or formats.has_malformed_call(turn.reply))
            for turn in turns
        )
        results = [result for turn in turns for result in _new_results(turn)]
        errors = [result[:_EXAMPLE_CHARS] for result in results if reads_as_failure(result)]
        failed = self.batch.failures
        late = [each.id for each in failed if each.cause is Cause.TIMEOUT]
        missed = [each.error[:_EXAMPLE_CHARS] for each in failed if each.blame is Blame.MISS]
        attempts = {t.rollout.id for t in self.batch.trajectories} | {each.id for each in failed}
        return {
            "truncated_rate": Share(cut, len(turns)),
            "malformed_rate": Share(broken, calls),
            "tool_error_rate": Share(errors, len(results)),
            "timeout_rate": Share(late, len(attempts)),
            "miss_rate": Share(missed, len(self.batch.rewards)),
        }

    @cached_property
    def rewards_seen(self) -> list[float]:
        """This step's rewards and the earlier steps' means, which show the rewards' scale."""
        means = [step.reward_mean for step in self.earlier if step.reward_mean is not None]
        return [*self.batch.rewards, *means]

    @cached_property
    def threshold(self) -> float | None:
        """The reward of a success, if that is known."""
        return threshold_for(self.config.eval.success_threshold, self.rewards_seen)

    @property
    def metrics(self) -> dict[str, float]:
        rates = {name: share.rate for name, share in self.shares.items() if share.total}
        return {"flat_groups": len(self.batch.flat), **rates}

    def if_alarming(self, metric: str) -> str | None:
        """A rate in words, if it has climbed, or is high and has not come down."""
        share = self.shares[metric]
        if len(share.faulty) < FEWEST_FAULTS:
            return None
        rate = share.rate
        before = [step.metrics[metric] for step in self.earlier if metric in step.metrics]
        words = f"{len(share.faulty)} of {share.total} ({rate:.0%}"
        if before and _has_climbed(before, rate, share.total, _LEAST_CLIMB.get(metric, WORSE_BY)):
            return f"{words}, up from {min(before):.0%})"
        high = rate > max(MOSTLY, max(before) - WORSE_BY) if before else rate >= _HIGH_RATE
        return f"{words})" if high else None


def _has_climbed(before: list[float], rate: float, total: int, least: float) -> bool:
    """Whether a rate is three standard errors above its lowest, or rose three steps in a row."""
    middle = (min(before) + rate) / 2
    noise = 3 * math.sqrt(2 * middle * (1 - middle) / total)
    recent = [*before[-3:], rate]
    steady = len(recent) == 4 and all(a < b for a, b in pairwise(recent))
    return rate - min(before) > max(noise, least) or (steady and rate - recent[0] >= 0.25)


def _new_results(turn: Turn) -> Iterator[str]:
    """The tool results that the model saw for the first time in this turn."""
    for message in reversed(turn.request["messages"]):
        if message["role"] == "assistant":
            return
        yield from formats.split_results(message)[0]


def _ending(turn: Turn) -> str:
    text = turn.reply.get("content") or ""
    return text if len(text) <= _EXAMPLE_CHARS else f"...{text[-_EXAMPLE_CHARS:]}"
