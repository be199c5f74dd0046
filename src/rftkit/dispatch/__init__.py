"""Runs each rollout wherever the agent is hosted, and gives exactly one outcome for it.

To add a host, subclass `base.Dispatcher` in a module of its own, and list it in `kinds.py`.
"""

from rftkit.dispatch.assignment import Assignment
from rftkit.dispatch.base import Dispatcher
from rftkit.dispatch.factory import create_dispatcher
from rftkit.dispatch.grader import Grader
from rftkit.dispatch.outcomes import Accepted, Replied
from rftkit.dispatch.settings import AgentSettings

__all__ = [
    "Accepted",
    "AgentSettings",
    "Assignment",
    "Dispatcher",
    "Grader",
    "Replied",
    "create_dispatcher",
]
