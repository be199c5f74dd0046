"""The input and output files of OpenAI's and Anthropic's batches."""

from collections.abc import Iterator

from rftkit.records import Json
from rftkit.transcripts.forms.items import Half, Item, LoggedCall
from rftkit.transcripts.spellings.values import as_text, first_of, object_in

NAME = "Batches"

_REQUESTS = ("body", "params")
_RESPONSES = ("response", "result", "error")


def recognises(row: Json) -> bool:
    return "custom_id" in row and first_of(row, *_REQUESTS, *_RESPONSES) is not None


def read(row: Json) -> Iterator[Item]:
    id_ = as_text(row["custom_id"])
    if request := first_of(row, *_REQUESTS):
        yield Half(id_, True, request)
    if response := first_of(row, *_RESPONSES):
        # An error has a `message` too, which is a text.
        body = object_in(first_of(object_in(response), "body", "message"))
        yield Half(id_, False, None if row.get("error") or body.get("error") else body)


def call_of(halves: list[Half]) -> LoggedCall:
    """Raises `ValueError` with the reason, unless these are one request and its response."""
    requests = [half.body for half in halves if half.is_request]
    responses = [half.body for half in halves if not half.is_request]
    if len(requests) > 1 or len(responses) > 1:
        raise ValueError(
            "several requests or responses have its `custom_id`. Read each batch by itself"
        )
    if not (requests and responses):
        raise ValueError(
            "it is half of a batch's call. Put the batch's input and output files in one folder, "
            "and name the folder as the source"
        )
    if not responses[0]:
        raise ValueError("its response is empty, or is an error")
    return LoggedCall(requests[0], responses[0], id=halves[0].id, is_loose=True)
