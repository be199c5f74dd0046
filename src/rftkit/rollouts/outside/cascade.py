"""The small model with production behind it. The agent's own SDK routes each call, as deployed."""

import inspect
from collections.abc import Iterator

from rftkit.records import Json, Trajectory
from rftkit.rollouts.outside.deployed import Deployed
from rftkit.rollouts.outside.production import Production
from rftkit.sdk.payload import CASCADE
from rftkit.sdk.routing import rules
from rftkit.sdk.routing.reasons import SERVER_FAULTS


class CascadeModel(Production):
    """The small model is the `deployed` one, or else the runtime's policy."""

    def __init__(self, confidence: float, deployed: Deployed | None) -> None:
        super().__init__(CASCADE)
        self.route_confidence = confidence
        self.complete_routed = deployed.complete if deployed else None
        # Rollouts that were routed by other rules say nothing of these.
        self.identity = [confidence, inspect.getsource(rules), deployed and deployed.identity]


def routes_of(trajectory: Trajectory) -> Iterator[Json]:
    """What became of each call that was offered to the small model."""
    return (turn.response["route"] for turn in trajectory.turns if "route" in turn.response)


def met_a_server_fault(trajectory: Trajectory) -> bool:
    """Whether production answered a call only because the small model's server did not."""
    return any(route["handed_over"] in SERVER_FAULTS for route in routes_of(trajectory))
