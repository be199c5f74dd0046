"""What `rftkit check` found, and how it is printed."""

from dataclasses import dataclass

from rftkit.rollouts import agent_metrics
from rftkit.rollouts.failures import describe_counts
from rftkit.training.diagnostics.audit import Audit
from rftkit.training.diagnostics.calls import CallKind, ToolUse, describe_calls, describe_tools

_INDENT = "\n" + " " * len("Rollouts:  ")


@dataclass(frozen=True)
class PreflightReport:
    """What `rftkit check` found. `problems` would stop learning, and `warnings` would slow it."""

    problems: list[str]
    warnings: list[str]
    groups: int
    groups_with_signal: int
    rollouts: int
    reward_mean: float | None
    metrics: dict[str, float]
    metric_rollouts: dict[str, int]
    steps: int
    step_seconds: float | None
    failures: dict[str, int]
    misses: dict[str, int]
    environment_failures: dict[str, int]
    calls: list[CallKind]
    tools: list[ToolUse]
    warm_start: str = ""
    warm_start_seconds: float | None = None
    audit: Audit | None = None

    def __str__(self) -> str:
        reward = "none" if self.reward_mean is None else f"{self.reward_mean:.3f}"
        lines = [
            f"Rollouts:  {self.rollouts} in {self.groups} groups, mean reward {reward}",
            f"Signal:    {self.groups_with_signal} of {self.groups} groups",
        ]
        for title, text in (
            ("Calls:    ", _INDENT.join(describe_calls(self.calls))),
            ("Tools:    ", _INDENT.join(describe_tools(self.tools))),
            ("Misses:   ", describe_counts(self.misses)),
            ("Outages:  ", describe_counts(self.environment_failures)),
            ("Metrics:  ", agent_metrics.described(self.metrics, self.metric_rollouts)),
            ("Warm start:", self.warm_start),
            ("Reward:   ", self.audit and str(self.audit)),
        ):
            lines += [f"{title} {text}"] * bool(text)
        for name, form in (
            ("truncated_rate", "Cut off:   {:.0%} of replies"),
            ("malformed_rate", "Malformed: {:.0%} of tool calls"),
            ("logprob_gap_max", "Logprobs:  sampler and learner differ by at most {:.2g}"),
        ):
            if name in self.metrics:
                lines.append(form.format(self.metrics[name]))
        if times := self._times():
            lines.append(f"Time:      {times}")
        lines += ["", *(f"problem: {problem}" for problem in self.problems)]
        lines += [f"warning: {warning}" for warning in self.warnings]
        flaws = self.audit.flaws if self.audit else []
        ready = (
            "The reward may teach the wrong thing. Otherwise: " * bool(flaws) + "Ready to train."
        )
        lines += map(str, flaws)
        return "\n".join([*lines, "Not ready to train." if self.problems else ready])

    def _times(self) -> str:
        parts = []
        if self.warm_start_seconds is not None:
            parts.append(f"about {_duration(self.warm_start_seconds)} for the warm start")
        if self.step_seconds is not None:
            parts.append(
                f"about {_duration(self.step_seconds)} a step, and "
                f"{_duration(self.step_seconds * self.steps)} for {self.steps} steps"
            )
        return ", then ".join(parts)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{seconds < 10:d}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
