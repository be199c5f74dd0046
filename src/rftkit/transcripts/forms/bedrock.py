"""Bedrock's model invocation logs."""

import re
from collections.abc import Iterator
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms.items import FAILED_CALL, OTHER_CALL, Beside, Item, LoggedCall
from rftkit.transcripts.spellings.values import as_text, object_in, seconds_of

NAME = "Bedrock's invocation logs"

_BODY_FILE = re.compile(r"(^|/)data/[^/]+_(input|output)\.json(\.gz)?$")


def recognises(row: Json) -> bool:
    return row.get("schemaType") == "ModelInvocationLog"


def read(row: Json) -> Iterator[Item]:
    given = object_in(row.get("input"))
    answered = object_in(row.get("output"))
    model = as_text(row.get("modelId"))
    if row.get("errorCode"):
        yield FAILED_CALL
    elif "embed" in model or "rerank" in model:
        yield OTHER_CALL
    else:
        yield LoggedCall(
            _body(given, "input"),
            _body(answered, "output"),
            id=as_text(row.get("requestId")),
            started=seconds_of(row.get("timestamp")),
            settings={"model": model},
            usage={
                "inputTokens": given.get("inputTokenCount"),
                "outputTokens": answered.get("outputTokenCount"),
            },
            is_loose=True,
        )


def is_body_file(name: str) -> bool:
    """Whether Bedrock wrote this file for a body that was too large for its log."""
    return bool(_BODY_FILE.search(name))


def _body(side: Json, name: str) -> Any:
    """A log names the bucket that it was written to. Only what was copied with it is read."""
    path = _BODY_FILE.search(side.get(f"{name}BodyS3Path") or "")
    if side.get(f"{name}BodyJson") is None and path:
        return Beside(path[0].lstrip("/"))
    return side.get(f"{name}BodyJson")
