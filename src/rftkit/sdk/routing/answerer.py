"""The one decision of who answers a model call.

It is a rollout's policy, the agent's own provider, or the small model with that provider behind it.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rftkit.sdk import context
from rftkit.sdk.capture.record import Capture
from rftkit.sdk.rollout import Rollout

if TYPE_CHECKING:
    from rftkit.sdk.routing.cascade import Cascade


@dataclass(frozen=True, slots=True)
class RolloutPolicy:
    """The rollout's runtime answers the call, and records it."""

    rollout: Rollout


@dataclass(frozen=True, slots=True)
class Provider:
    """The agent's own provider answers the call, unchanged. It is noted in `capture`, if any.

    With a `cascade`, the call is first offered to the small model.
    """

    capture: Capture | None
    cascade: "Cascade | None" = None


_UNRECORDED = Provider(None)


def answerer() -> RolloutPolicy | Provider:
    """Who answers a model call that is made now."""
    if context.is_untrained():
        return _UNRECORDED
    data = context.current_data()
    if data.rollout is None:
        return Provider(data.capture, data.cascade) if data.in_production else _UNRECORDED
    if data.rollout._production_calls:
        return Provider(data.rollout._production_calls, data.cascade)
    return RolloutPolicy(data.rollout)


def rollout_for_model_call() -> Rollout | None:
    """For adapters: the rollout whose policy must answer this call, or None for the provider.

    Unlike `current_rollout`, it honours `untrained()`, gives None in a rollout that `production`
    answers, and notices a context that was lost.
    """
    if context.current_rollout() is None and not context.is_untrained():
        context.report_lost_context(
            "A wrapped model client was called with no rollout in context, so the call is not "
            "part of training and belongs to the production endpoint. In a worker thread, run "
            "the function as rftkit.carry_rollout(fn). If the call is meant to stay out of "
            "training, put it inside `with rftkit.untrained():`."
        )
    chosen = answerer()
    return chosen.rollout if isinstance(chosen, RolloutPolicy) else None


def capture_for_model_call() -> Capture | None:
    """For adapters: where to note a call that the provider answers. It honours `untrained()`."""
    chosen = answerer()
    return chosen.capture if isinstance(chosen, Provider) else None


def cascade_for_model_call() -> "Cascade | None":
    """For adapters: where to offer a call before the provider gets it. It honours `untrained()`."""
    chosen = answerer()
    return chosen.cascade if isinstance(chosen, Provider) else None
