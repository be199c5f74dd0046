"""OpenAI's Responses, in which a call may continue an earlier one by its id."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from rftkit.records import Json
from rftkit.runtime.apis import chat, known_fields, to_chat
from rftkit.runtime.apis.chat_request import ChatRequest, Positive
from rftkit.runtime.bodies import convert, sse_event
from rftkit.runtime.errors import ApiError
from rftkit_adapters import _responses_reply, _responses_request

FIELDS = known_fields.RESPONSES


class _Body(msgspec.Struct):
    """What the translation leaves out, or would have refused under chat's name."""

    stream: bool | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    max_output_tokens: Positive | None = None


def parse(body: Json) -> ChatRequest:
    own, fields = convert(body, _Body), to_chat.translate(body, _responses_request.translated)
    if not (fields["messages"] or own.previous_response_id):
        raise ApiError("`input` is empty.", param="input")
    request = chat.parse_continuation(fields | {"stream": own.stream})
    request.truncate = own.truncation == "auto"
    request.previous_id = own.previous_response_id or None
    request.store = own.store is not False
    request.instructions = 1 if body.get("instructions") else 0
    return request


def reply(request: ChatRequest, completion: Json) -> Json:
    return _responses_reply.to_response(completion, request.options, request.previous_id)


def events(request: ChatRequest, completion: Json) -> Iterator[bytes]:
    for event in _responses_reply.events(reply(request, completion)):
        yield sse_event(event, event["type"])


def error_event(error: ApiError) -> bytes:
    details = {key: error.body["error"][key] for key in ("message", "code", "param")}
    return sse_event({**error.body, **details, "sequence_number": 0}, "error")
