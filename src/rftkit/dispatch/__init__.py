"""Gets each rollout executed wherever the agent runs, and reports exactly one outcome."""

from rftkit.dispatch.factory import create_dispatcher
from rftkit.dispatch.payload import build_payload
from rftkit.dispatch.protocol import Accepted, Assignment, Dispatcher, Outcome, Replied
from rftkit.dispatch.settings import AgentSettings

__all__ = [
    "Accepted",
    "AgentSettings",
    "Assignment",
    "Dispatcher",
    "Outcome",
    "Replied",
    "build_payload",
    "create_dispatcher",
]
