"""The part of a gate's report that is about a cascade: its fields, and its words."""

import shlex
from dataclasses import dataclass, field

from rftkit.evaluation.cost import Money, dollars
from rftkit.evaluation.gate.calibration import Point
from rftkit.evaluation.scorecard import table_lines
from rftkit.rollouts.failures import describe_counts
from rftkit.sdk.routing import route

SERVE_URL = "http://127.0.0.1:8700/v1"
WORTH_TRYING = "A cascade looks worth trying"


@dataclass(frozen=True)
class CascadeResult:
    """The threshold, and the `curve` on the validation tasks that it was chosen from.

    The counts are of the model calls in the gate's own rollouts, with `handed_over` by reason.
    `variables` are what to deploy, and there are none without a pass.
    """

    confidence: float | None = None
    calibration_tasks: int = 0
    curve: list[Point] = field(default_factory=list)
    kept: int = 0
    handed_over: dict[str, int] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def sentence(self) -> str:
        calls = self.kept + sum(self.handed_over.values())
        if not calls:
            return ""
        return (
            f"At a confidence of {self.confidence:g}, the small model kept "
            f"{self.kept / calls:.0%} of {calls:,} calls."
        )

    def curve_lines(self, money: Money | None) -> list[str]:
        if not self.curve:
            return []
        has_success = self.curve[0].success is not None
        measure = "success" if has_success else "reward"
        rows = [["confidence", "calls kept", measure, "reward against production", "bill", ""]]
        for point in self.curve:
            rows.append(
                [
                    f"{point.confidence:g}",
                    f"{point.kept:.0%}",
                    f"{point.success:.1%}" if has_success else f"{point.reward:.3f}",
                    f"{point.difference:+.3f}",
                    dollars(bill_at(point, money)),
                    "chosen" if point.confidence == self.confidence else "",
                ]
            )
        heading = f"Estimated from {self.calibration_tasks:,} validation tasks:"
        return [heading, *table_lines(rows), ""]

    def reason_lines(self) -> list[str]:
        return [f"Handed over: {describe_counts(self.handed_over)}."] if self.handed_over else []

    def trial_lines(self) -> list[str]:
        if not self.variables:
            return []
        lines = ["", "To try it, start `rftkit serve` and set these where the agent runs:"]
        lines += [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return [*lines, f"Also set {route.KEY} to the key that it prints."]


def bill_at(point: Point, money: Money | None) -> float | None:
    """Production's bill for 1,000 tasks, if each call that is left to it costs its average."""
    if money is None or money.before is None:
        return None
    return money.before * (1 - point.kept)
