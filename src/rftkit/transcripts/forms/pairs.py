"""A request beside its response, in any API's form. NeMo Gym's rollouts are such rows."""

from collections.abc import Iterator
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms.items import Call, Item, Unread
from rftkit.transcripts.spellings.marks import with_reward
from rftkit.transcripts.spellings.messages import are_messages
from rftkit.transcripts.spellings.requests import FIELDS
from rftkit.transcripts.spellings.responses import is_whole_response
from rftkit.transcripts.spellings.values import (
    as_text,
    decoded,
    first_of,
    object_in,
    seconds_of,
)

NAME = "Requests beside responses"

REQUESTS = (
    *("request", "responses_create_params", "modelInput", "request_body", "requestBody"),
    *("body", "input", "inputs"),
)
RESPONSES = (
    *("response", "modelOutput", "response_body", "responseBody"),
    *("output", "outputs", "completion"),
)
_IDS = ("id", "request_id", "custom_id", "recordId")
_TRACES = ("trace_id", "traceId")
_TIMES = ("timestamp", "created_at", "start_time")


def recognises(row: Json) -> bool:
    if not any(name in row for name in RESPONSES):
        return False
    if row.get("messages") is None and _request_in(row):
        return True
    response = _body(first_of(row, *RESPONSES))
    messages = decoded(first_of(row, "messages", "input"))
    if is_whole_response(response):
        return messages is not None
    # A data set may repeat its last reply in a column of its own.
    return bool(row.get("messages")) and are_messages(messages) and _awaits_reply(messages)


def read(row: Json) -> Iterator[Item]:
    row = with_reward(row)
    name = _request_in(row) if row.get("messages") is None else None
    request = _body(row[name]) if name else {k: v for k, v in row.items() if k not in RESPONSES}
    response = _body(first_of(row, *RESPONSES))
    if response is None or object_in(response).get("error"):
        raise ValueError("its response is empty, or is an error")
    known = {*RESPONSES, *_IDS, *_TRACES, *_TIMES, "reward", "model"}
    known |= {name} if name else {*FIELDS, "input", "instructions"}
    yield Unread([key for key, value in row.items() if key not in known and value is not None])
    yield Call(
        request,
        response,
        id=as_text(first_of(row, *_IDS)),
        trace=as_text(first_of(row, *_TRACES)),
        started=seconds_of(first_of(row, *_TIMES)),
        settings={"model": row.get("model")},
        reward=row.get("reward"),
        is_loose=True,
    )


def _request_in(row: Json) -> str | None:
    return next((name for name in REQUESTS if _is_request(_body(row.get(name)))), None)


def _is_request(body: Any) -> bool:
    return isinstance(body, dict) and first_of(body, "messages", "input") is not None


def _body(value: Any) -> Any:
    """A log of HTTP, or a batch's file, has the body beside a status or an address."""
    if isinstance(value, str) and not is_whole_response(decoded(value)):
        return decoded(value) if _is_request(decoded(value)) else value
    value = decoded(value)
    return decoded(value["body"]) if isinstance(value, dict) and "body" in value else value


def _awaits_reply(messages: list[Json]) -> bool:
    return messages[-1].get("role") in ("user", "tool", "function", "system")
