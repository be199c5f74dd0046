"""The feedback on captured calls for each model, which is how a canary is read."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from rftkit.console import one_line
from rftkit.evaluation.statistics import Estimate, mean_of, rate_of
from rftkit.records import Json
from rftkit.transcripts.authors import ROUTED
from rftkit.transcripts.captured import CapturedCall, CapturedCalls

_MOST_NAMED = 5


@dataclass(frozen=True, slots=True)
class ModelFeedback:
    """`failed` counts the handler's errors, and `rated` the calls that have feedback."""

    model: str
    calls: int
    failed: int
    rated: int
    reward: Estimate | None


@dataclass(frozen=True, slots=True)
class FeedbackSummary:
    """`unknown_ids` have feedback, but no captured call."""

    models: list[ModelFeedback]
    unknown_ids: list[str]

    def __str__(self) -> str:
        width = max(len(name) for name in ["Model", *(each.model for each in self.models)])
        lines = [f"{'Model':{width}}    Calls  Failed   Rated  Mean reward (95% interval)"]
        for each in self.models:
            counts = f"{each.calls:8,}{each.failed:8,}{each.rated:8,}"
            lines.append(
                f"{one_line(each.model):{width}} {counts}  {described_reward(each.reward)}"
            )
        if ids := self.unknown_ids:
            named = ", ".join(ids[:_MOST_NAMED])
            if len(ids) > _MOST_NAMED:
                named += ", ..."
            lines.append(
                f"\nUnknown ids, with feedback but no captured call: {len(ids):,} ({named}). "
                "Their feedback is kept, and counts if the call is saved later."
            )
        return "\n".join(lines)


class FeedbackCounts:
    """Is shown each captured call, and keeps only its outcome."""

    def __init__(self) -> None:
        self._outcomes: dict[str, list[tuple[bool, float | None]]] = defaultdict(list)

    def add(self, call: CapturedCall) -> None:
        calls = call.record["calls"]
        if any("route" in each for each in calls):
            # Not by who answered, since the small model keeps the easier calls.
            name = " + ".join(sorted({each["model"] or "unknown" for each in calls})) + ROUTED
        else:
            name = " + ".join(sorted(set(map(_model_of, calls))))
        self._outcomes[name].append((bool(call.record["failed"]), call.reward))

    def summary(self, unknown_ids: list[str]) -> FeedbackSummary:
        models = []
        for name, calls in sorted(self._outcomes.items()):
            rewards = [reward for _, reward in calls if reward is not None]
            failed = sum(failed for failed, _ in calls)
            models.append(
                ModelFeedback(name, len(calls), failed, len(rewards), reward_estimate(rewards))
            )
        return FeedbackSummary(models, unknown_ids)


def feedback_summary(captured: CapturedCalls, warn: Callable[[str], None]) -> FeedbackSummary:
    """It needs no transcripts, and so takes a fraction of the time of a source's whole summary."""
    counts = FeedbackCounts()
    for call in captured.read(warn):
        counts.add(call)
    return counts.summary(sorted(captured.feedback.keys() - captured.calls.keys()))


def _model_of(call: Json) -> str:
    """Behind a router one name stands for several models, which only their replies tell apart."""
    asked, served = call["model"] or "unknown", call["served_by"]
    return asked if served in asked else f"{asked} ({served})"


def reward_estimate(rewards: list[float]) -> Estimate | None:
    """Thumbs get Wilson's interval, as Student's has no width while they all agree."""
    if set(rewards) <= {0, 1}:
        return rate_of(rewards)
    if set(rewards) <= {-1, 1} and (rate := rate_of([reward > 0 for reward in rewards])):
        mean, low, high = (2 * (each or 0) - 1 for each in (rate.mean, rate.low, rate.high))
        return Estimate(mean, low, high, rate.tasks)
    return mean_of(rewards)


def described_reward(reward: Estimate | None) -> str:
    if reward is None:
        return "none"
    interval = "" if reward.low is None else f" ({reward.low:.3f} to {reward.high:.3f})"
    return f"{reward.mean:.3f}{interval}"
