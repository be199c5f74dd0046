"""Reads an agent's reply as an outcome."""

from typing import Any

from rftkit.dispatch.host.calling import Reply
from rftkit.dispatch.protocol import Accepted, Outcome, Replied
from rftkit.sdk.payload import read
from rftkit.sdk.results import InvalidReward, error_of, rewards_of
from rftkit.store import Cause, Failure

_WILL_REPORT_LATER = ("accepted", "processing")


def outcome_of_reply(reply: Reply) -> Outcome:
    if reply.error is not None:
        return Failure(Cause.AGENT_ERROR, reply.error)
    return outcome_of(reply.result)


def outcome_of(result: Any) -> Outcome:
    if (message := error_of(result)) is not None:
        return Failure(Cause.AGENT_ERROR, message)
    try:
        rewards = rewards_of(result)
    except InvalidReward as error:
        return Failure(Cause.INVALID_REWARD, str(error))
    if rewards is None and str(read(result, "status")) in _WILL_REPORT_LATER:
        return Accepted()
    return Replied(rewards)
