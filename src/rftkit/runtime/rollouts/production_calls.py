"""`/production-calls`: what the SDK says of the calls that the agent's own provider answered."""

import re
from typing import Annotated

import msgspec

from rftkit.records import Cause, Failure, Json
from rftkit.runtime.errors import ApiError
from rftkit.runtime.rollouts.live_rollout import LiveRollout
from rftkit.sdk.payload import OWN_PROVIDER
from rftkit.sdk.rate_limits import LONGEST_WAIT
from rftkit.store.rollouts import Recorder

_OVERFLOW = re.compile(
    r"context[ _](length|window)|ContextWindow|(prompt|input) is too long", re.IGNORECASE
)


class ProductionReport(msgspec.Struct, rename="pascal", kw_only=True):
    """Either a `pause` for a rate limit that begins now, or the calls as capture records them.

    `failed_call` is the error of the last call, if that failed. `problem` says why there is no
    record.
    """

    job_arn: str | None = None
    pause: Annotated[float, msgspec.Meta(ge=0, le=LONGEST_WAIT)] | None = None
    id: str = ""
    record: Json | None = None
    failed_call: str | None = None
    problem: str | None = None


async def record_calls(live: LiveRollout, said: ProductionReport, recorder: Recorder) -> str | None:
    """Stores the calls as turns. If that cannot be done, it returns the reason."""
    live.admit()
    if live.outside is None or live.outside.name not in OWN_PROVIDER:
        raise ApiError(f"Rollout {live.id} is not one that production answers.", 409)
    if said.pause is not None:
        live.note_pause(said.pause)
        return None
    async with live.recording:
        if said.id in live.recorded:  # The reply to an earlier attempt was lost.
            return None
        live.recorded.add(said.id)
        problem = said.problem
        try:
            turns = list(live.outside.turns_of(said.record)) if said.record else []
        except ValueError as error:
            turns, problem = [], str(error)
        for turn in turns:
            call, _ = live.begin_call(b"", 0)
            live.end_call(call)
            await recorder.add_turn(live.id, call.number, turn, call.digest)
            live.turns += 1
    if said.failed_call:
        live.last_call_failure = _failure_of(said.failed_call, live)
    return problem


def _failure_of(error: str, live: LiveRollout) -> Failure:
    text = f"The agent's call to its own provider failed with {error}"
    if not _OVERFLOW.search(error):
        return Failure(Cause.UPSTREAM_ERROR, text)
    return Failure(Cause.CONTEXT_OVERFLOW if live.turns else Cause.PROMPT_TOO_LONG, text)
