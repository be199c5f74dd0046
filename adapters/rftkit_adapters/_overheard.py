"""What a provider itself said of a reply, where a framework drops that or makes something up.

Strands and LiteLLM both report a normal ending for a stream that died, and for some endings that
they do not know. Strands also leaves out which model answered.
"""

import json
from contextlib import suppress
from typing import Any

from rftkit_adapters._request_reader import Json
from rftkit_adapters._streams import ENDING_FIELDS, MALFORMED


class Overheard:
    """Listening costs the request little, since the reading is left to `corrected`."""

    def __init__(self) -> None:
        self._body: object = None
        self._fields: Json = {}

    def hear_body(self, body: object) -> None:
        """Takes the text of a whole reply, from any provider."""
        self._body = body

    def begin(self) -> None:
        """From now on a reply has only the ending and the usage that `hear` is told of."""
        self._fields = {"ending": None, "usage": {}}

    def hear(self, piece: Any, ending: str | None = None) -> None:
        """Takes a reply of OpenAI's client or of LiteLLM, or a piece of a streamed one."""
        with suppress(Exception):  # Capture never fails a request.
            self._hear(piece, ending)

    def _hear(self, piece: Any, ending: str | None) -> None:
        piece = _field(piece, "response") or piece  # as in an event of the Responses API
        choices = _field(piece, "choices")
        ending = ending or (_field(choices[0], "finish_reason") if choices else None)
        if _field(piece, "object") == "response":
            ending = _ending_of_response(piece)
        said = {"id": _field(piece, "id"), "model": _field(piece, "model"), "ending": ending}
        self._fields |= {name: value for name, value in said.items() if value}
        if usage := _field(piece, "usage"):
            counts = usage if isinstance(usage, dict) else usage.model_dump(warnings=False)
            self._fields["usage"] |= {name: count for name, count in counts.items() if count}

    def corrected(self, completion: Json) -> Json:
        """A framework's chat completion, with what was overheard in place of its own account."""
        fields = self._fields | _said_in(self._body)
        if "ending" not in fields:
            return completion
        choice, ending = completion["choices"][0], fields.pop("ending")
        if choice.get("finish_reason") != MALFORMED:  # which only the arguments can show
            choice = choice | {"finish_reason": ending}
        return completion | fields | {"choices": [choice]}


def _field(holder: object, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)


def _ending_of_response(response: object) -> Any:
    reason = _field(_field(response, "incomplete_details"), "reason") or _field(response, "status")
    return None if reason in ("queued", "in_progress") else reason


def _said_in(body: Any) -> Json:
    """The ending and the model. A body of no known form gives neither."""
    try:
        reply = body if isinstance(body, dict) else json.loads(body)
        if reply.get("choices"):
            ending = reply["choices"][0].get("finish_reason")
        elif reply.get("candidates"):  # Gemini's
            ending = reply["candidates"][0].get("finishReason")
        elif reply.get("object") == "response":
            ending = _ending_of_response(reply)
        else:
            ending = next(reply[name] for name in ENDING_FIELDS if name in reply)
    except (ValueError, TypeError, AttributeError, StopIteration):
        return {}
    model = reply.get("model") or reply.get("modelVersion")
    return {"ending": ending, "model": model} if model else {"ending": ending}
