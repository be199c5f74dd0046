"""LiteLLM's standard logging payload, and the rows of its proxy's spend logs."""

from collections.abc import Iterator

from rftkit.records import Json
from rftkit.transcripts.forms.items import FAILED_CALL, OTHER_CALL, Item, LoggedCall
from rftkit.transcripts.spellings.values import as_text, decoded, first_of, object_in, seconds_of

NAME = "LiteLLM's logs"

_CHATS = ("completion", "responses", "messages", "pass_through")


def recognises(row: Json) -> bool:
    return {"call_type", "response", "startTime"} <= row.keys()


def read(row: Json) -> Iterator[Item]:
    kind = row["call_type"] or "completion"
    if row.get("status") == "failure":
        yield FAILED_CALL
        return
    if "text_completion" in kind or not any(each in kind for each in _CHATS):
        yield OTHER_CALL
        return
    settings = object_in(row.get("model_parameters"))
    request = decoded(row.get("messages"))
    if not request:  # Spend logs keep it here.
        request = object_in(row.get("proxy_server_request"))
        request = request.get("body", request)
    elif "responses" in kind:
        request = {"input": request}
    yield LoggedCall(
        request,
        row["response"],
        id=as_text(first_of(row, "id", "request_id")),
        trace=as_text(first_of(row, "trace_id", "session_id")),
        started=seconds_of(row.get("startTime")),
        settings={**settings, "model": row.get("model")},
        usage=row,
        # It makes up a trace for each call that names none.
        is_loose=True,
    )
