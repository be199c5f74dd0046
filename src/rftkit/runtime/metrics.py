"""The runtime's Prometheus metrics."""

from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from rftkit.records import RolloutRecord

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self, rollouts_in_memory: Callable[[], int]) -> None:
        # Our own, since a process may hold several runtimes and the user's metrics too.
        self._registry = registry = CollectorRegistry()
        self.late_calls = 0
        counter = partial(Counter, registry=registry)
        self._late = counter("rftkit_late_calls", "Calls and reports refused as too late")
        self._errors = counter("rftkit_refusals", "Requests answered with an error", ["code"])
        self._rollouts = counter("rftkit_rollouts", "Rollouts that ended", ["status", "cause"])
        self._prompt_tokens = counter("rftkit_prompt_tokens", "Tokens in the prompts of turns")
        self._sampled_tokens = counter("rftkit_sampled_tokens", "Tokens sampled in turns")
        self._turn_seconds = Histogram(
            "rftkit_turn_seconds", "Time to sample a turn", buckets=_SECONDS, registry=registry
        )
        live = Gauge("rftkit_live_rollouts", "Rollouts held in memory", registry=registry)
        live.set_function(rollouts_in_memory)

    def count_turn(self, prompt_tokens: int, sampled_tokens: int, seconds: float) -> None:
        self._prompt_tokens.inc(prompt_tokens)
        self._sampled_tokens.inc(sampled_tokens)
        self._turn_seconds.observe(seconds)

    def count_rollout(self, rollout: RolloutRecord) -> None:
        cause = rollout.failure.cause.value if rollout.failure else ""
        self._rollouts.labels(rollout.status.value, cause).inc()

    def count_error(self, status: int, late: bool) -> None:
        self._errors.labels(status).inc()
        self._late.inc(late)
        self.late_calls += late

    def text(self) -> bytes:
        return generate_latest(self._registry)
