"""Reads an agent's reply as an outcome."""

from collections.abc import Mapping
from typing import Any

from rftkit.dispatch.host.calling import Reply
from rftkit.dispatch.protocol import Accepted, Outcome, Replied
from rftkit.sdk.results import InvalidReward, rewards_of
from rftkit.store import Cause, Failure

_WILL_REPORT_LATER = ("accepted", "processing")


def outcome_of_reply(reply: Reply) -> Outcome:
    if reply.error is not None:
        return Failure(Cause.AGENT_ERROR, reply.error)
    return outcome_of(reply.result)


def outcome_of(result: Any) -> Outcome:
    fields = result if isinstance(result, Mapping) else {}
    if fields.get("status") == "error":
        return Failure(Cause.AGENT_ERROR, str(fields.get("error", "The agent's status is error.")))
    try:
        rewards = rewards_of(result)
    except InvalidReward as error:
        return Failure(Cause.INVALID_REWARD, str(error))
    if rewards is None and fields.get("status") in _WILL_REPORT_LATER:
        return Accepted()
    return Replied(rewards)
