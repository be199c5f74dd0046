"""`production` as a model: the agent calls its own provider, and its SDK reports those calls."""

import time
from collections.abc import Iterator

from rftkit.records import Json, Turn
from rftkit.runtime.errors import UpstreamRejected
from rftkit.runtime.model.outside_model import NotePause, OutsideModel
from rftkit.runtime.model.samples import Sample
from rftkit.sdk.capture import record as capture_record
from rftkit.sdk.payload import PRODUCTION
from rftkit.transcripts.calls import chat_calls

UNREADABLE = "unreadable"
"""The field of a turn's request that says why it holds a placeholder, and not the conversation."""


class Production(OutsideModel):
    """The trainer never reaches the provider, and so needs neither its address nor its key."""

    def __init__(self, name: str = PRODUCTION) -> None:
        super().__init__(name)

    async def sample(self, request: Json, note_pause: NotePause) -> Sample:
        raise UpstreamRejected(
            f"`{self.name}` answers this rollout, but the agent sent its call to the trainer. Wrap "
            "its client with an adapter of rftkit 0.3.0 or newer, which then calls its usual "
            "provider. Or name the model in place of `production`, as in openai/gpt-4.1."
        )

    def turns_of(self, record: Json) -> Iterator[Turn]:
        """Raises `ValueError` with the reason, if this is no record that capture makes."""
        try:
            if record["rftkit_capture"] > capture_record.FORMAT:
                raise ValueError("the agent has a newer rftkit than the trainer")
            calls = list(capture_record.whole_calls(record))
            for call, (request, completion) in zip(calls, _translated(calls), strict=True):
                started = call.get("started_at") or time.time()
                ended = started + (call.get("seconds") or 0)
                response = {"id": call["id"], **completion, "usage": call.get("usage")}
                if "route" in call:
                    response["route"] = call["route"]
                yield Turn(request, response, [], [], [], 0, started, ended)
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError("they are not as capture records them") from None


def _translated(calls: list[Json]) -> list[tuple[Json, Json]]:
    """A call with an image, say, has no form that the policy takes. Its tokens still count."""
    try:
        return list(chat_calls(calls))
    except ValueError as error:
        reason = str(error)
    asked = [{"role": "user", "content": f"(This call cannot be shown, as {reason}.)"}]
    choice = {"message": {"role": "assistant", "content": ""}, "finish_reason": None}
    return [
        (
            {"model": call["model"], "messages": asked, UNREADABLE: reason},
            {"model": call["served_by"], "choices": [choice]},
        )
        for call in calls
    ]
