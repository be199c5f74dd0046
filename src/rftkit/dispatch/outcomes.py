"""How a dispatched rollout can end, and how an agent's reply is read as such an outcome."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rftkit.dispatch.assignment import Assignment
from rftkit.dispatch.host.results import HandlerResult
from rftkit.errors import shortened
from rftkit.records import Cause, Failure
from rftkit.sdk.lifecycle import SHARED_AGENT_ADVICE
from rftkit.sdk.metrics import metrics_of
from rftkit.sdk.payload import get_field
from rftkit.sdk.results import InvalidReward, failure_of, rewards_of

MAX_ERROR_CHARS = 2_000

_WILL_REPORT_LATER = ("accepted", "processing")
_SHARED_AGENT_SIGNS = ("ConcurrencyException", "Concurrent invocations are not supported")


@dataclass(frozen=True, slots=True)
class Replied:
    """The agent finished. `rewards` and `metrics` are its reply's, for when it reported none.

    `result` is the whole reply and `folder` is a command's working folder, both for a grader.
    `if_unscored` is how the rollout fails if there is neither a grader nor a judge to score it.
    """

    rewards: list[float] | None
    metrics: dict[str, float] = field(default_factory=dict)
    result: Any = field(default=None, compare=False)
    folder: Path | None = field(default=None, compare=False)
    may_report_later: bool = field(default=True, compare=False)
    if_unscored: Failure | None = None


@dataclass(frozen=True, slots=True)
class Accepted:
    """The agent took the rollout and will report to the runtime when it is done."""


Outcome = Replied | Accepted | Failure


class DispatchFailed(Exception):
    """Ends a dispatch with a failure as its outcome."""

    def __init__(self, cause: Cause, error: str) -> None:
        super().__init__(error)
        self.failure = Failure(cause, error)


def outcome_of_reply(reply: HandlerResult) -> Outcome:
    """Reads the `HandlerResult` of a `host.agent.Agent`."""
    if reply.error is not None:
        return Failure(Cause.ENVIRONMENT_ERROR if reply.outage else Cause.AGENT_ERROR, reply.error)
    outcome = outcome_of(reply.result)
    if isinstance(outcome, Replied) and reply.whole is not None:
        return replace(outcome, result=reply.whole)
    return outcome


def outcome_of(result: Any) -> Outcome:
    """Reads a handler's return value, or a host's decoded reply."""
    if failure := failure_of(result):
        message, cause = failure
        return Failure(Cause(cause), message)
    try:
        rewards = rewards_of(result)
    except InvalidReward as error:
        return Failure(Cause.INVALID_REWARD, str(error))
    if rewards is None and str(get_field(result, "status")) in _WILL_REPORT_LATER:
        return Accepted()
    return Replied(rewards, metrics_of(result), result)


def sanitised(failure: Failure, assignment: Assignment) -> Failure:
    """`failure`, fit to store and show: without secrets, short, and with any known advice."""
    # Client errors quote the URL, which holds the secret. Lone surrogates cannot be stored.
    error = failure.error
    for secret in filter(None, (assignment.wire_id, assignment.call_key)):
        error = error.replace(secret, assignment.rollout_id)
    error = shortened(error.encode(errors="replace").decode(), MAX_ERROR_CHARS)
    if any(sign in error for sign in _SHARED_AGENT_SIGNS) and "per rollout" not in error:
        error = f"{error} {SHARED_AGENT_ADVICE}"
    # A host that refused our endpoint never ran the agent, so the model must not be penalised.
    refused = "RFT_ALLOWED_ENDPOINTS" in error
    return Failure(Cause.DISPATCH_ERROR if refused else failure.cause, error)
