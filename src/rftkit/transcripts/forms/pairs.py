"""A request beside its response, in any API's form. NeMo Gym's rollouts are such rows."""

from collections.abc import Iterator
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms.items import Item, LoggedCall, Unread
from rftkit.transcripts.spellings.marks import is_learned, is_row_learned, with_reward
from rftkit.transcripts.spellings.messages import are_messages, awaits_reply, is_message
from rftkit.transcripts.spellings.requests import FIELDS
from rftkit.transcripts.spellings.responses import is_whole_response
from rftkit.transcripts.spellings.values import (
    as_text,
    count_in,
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
_STATUSES = ("status_code", "statusCode", "status")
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
    return bool(row.get("messages")) and are_messages(messages) and awaits_reply(messages)


def read(row: Json) -> Iterator[Item]:
    row = with_reward(row)
    name = _request_in(row) if row.get("messages") is None else None
    request = _body(row[name]) if name else {k: v for k, v in row.items() if k not in RESPONSES}
    response = _body(first_of(row, *RESPONSES))
    wrapper = object_in(first_of(row, *RESPONSES))
    has_failed = _has_failed(row) or ("body" in wrapper and _has_failed(wrapper))
    if response is None or has_failed or object_in(response).get("error"):
        raise ValueError("its response is empty, or is an error")
    if not is_row_learned(row) or (is_message(response) and not is_learned(response)):
        raise ValueError("its response is masked")
    known = {*RESPONSES, *_IDS, *_TRACES, *_TIMES, *_STATUSES, "reward", "model", "tools"}
    known |= {"finish_reason", "stop_reason"}
    known |= {name} if name else {*FIELDS, "input", "instructions"}
    yield Unread([key for key, value in row.items() if key not in known and value is not None])
    yield LoggedCall(
        request,
        response,
        id=as_text(first_of(row, *_IDS)),
        trace=as_text(first_of(row, *_TRACES)),
        started=seconds_of(first_of(row, *_TIMES)),
        settings={"model": row.get("model"), "tools": decoded(row.get("tools"))},
        ending=first_of(row, "finish_reason", "stop_reason"),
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


def _has_failed(holder: Json) -> bool:
    status = first_of(holder, *_STATUSES)
    is_error = status in ("error", "failed", "failure") or (count_in(status) or 0) >= 400
    return is_error or bool(holder.get("error"))
