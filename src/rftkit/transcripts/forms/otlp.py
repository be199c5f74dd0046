"""OpenTelemetry's spans as OTLP's JSON, or one to a row as the SDK's console and Phoenix give."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms import phoenix, spans
from rftkit.transcripts.forms.items import (
    FAILED_CALL,
    OTHER_SPAN,
    Alias,
    FailedTrace,
    Item,
    LoggedScore,
)
from rftkit.transcripts.spellings.values import (
    as_text,
    first_of,
    object_in,
    seconds_of,
    without_nulls,
)

NAME = "OpenTelemetry"

_BATCHES = ("resourceSpans", "resource_spans", "batches")
_SCOPES = ("scopeSpans", "scope_spans")
_ERRORS = (2, "STATUS_CODE_ERROR", "ERROR")
_EVALUATION = "gen_ai.evaluation"
_DROPPED = (
    "its span had more attributes than the tracer keeps. Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT "
    "where the agent runs"
)


def recognises(row: Json) -> bool:
    if any(isinstance(row.get(name), list) for name in (*_BATCHES, *_SCOPES)):
        return True
    if "context.span_id" in row:
        return True
    return "attributes" in row and bool(_id_of(row, "span"))


def read(row: Json) -> Iterator[Item]:
    if not row.keys() & {*_BATCHES, *_SCOPES}:
        yield from _span(row)
    for batch in first_of(row, *_BATCHES) or [row]:
        for scope in first_of(batch, *_SCOPES) or ():
            for span in scope.get("spans") or ():
                yield from _span(span)


def _span(span: Json) -> Iterator[Item]:
    trace = _id_of(span, "trace")
    id_ = _id_of(span, "span")
    parent = _hex(first_of(span, "parentSpanId", "parent_span_id", "parent_id"))
    attributes = _attributes(span)
    if span.get("span_kind") == "LLM" and not spans.is_model_call(attributes):
        attributes["openinference.span.kind"] = "LLM"  # Phoenix's API moves it out of them.
    events = [(event.get("name"), _attributes(event)) for event in span.get("events") or ()]
    ended = seconds_of(first_of(span, "endTimeUnixNano", "end_time_unix_nano", "end_time"))
    status = first_of(object_in(span.get("status")), "code", "status_code")
    has_failed = (status or span.get("status_code")) in _ERRORS
    has_failed = has_failed or bool(attributes.get("error.type"))
    yield from phoenix.in_columns(span, trace, id_)
    if phoenix.recognises(span):  # Spans that were joined with their annotations.
        yield from phoenix.read(span)
    for _, fields in events:
        if name := as_text(fields.get(f"{_EVALUATION}.name")):
            value = first_of(fields, f"{_EVALUATION}.score.value", f"{_EVALUATION}.score.label")
            yield LoggedScore(trace, name, value, ended, id_)
    if has_failed and not parent:
        yield FailedTrace(trace)
    if not spans.is_model_call(attributes):
        yield from spans.agents_tools(attributes, trace)
        yield Alias(id_, trace)
        yield OTHER_SPAN
    elif has_failed:
        yield FAILED_CALL
    else:
        call = spans.call_of(attributes, events)
        has_lost = first_of(span, "droppedAttributesCount", "dropped_attributes_count")
        if has_lost and not isinstance(call.request, dict):
            call = replace(call, problem=_DROPPED)
        started = first_of(span, "startTimeUnixNano", "start_time_unix_nano", "start_time")
        yield replace(
            call, id=id_, trace=trace, parent=parent, started=seconds_of(started), ended=ended
        )


def _id_of(span: Json, kind: str) -> str:
    given = first_of(span, f"{kind}Id", f"{kind}_id", f"context.{kind}_id")
    return _hex(given or object_in(span.get("context")).get(f"{kind}_id"))


def _hex(given: Any) -> str:
    """OTLP asks for hexadecimal, but protobuf's own JSON writes base64."""
    text = as_text(given)
    return base64.b64decode(text).hex() if text.endswith("=") else text.removeprefix("0x")


def _attributes(holder: Json) -> Json:
    given = holder.get("attributes")
    if isinstance(given, list):
        return {each["key"]: _value(each.get("value")) for each in given}
    columns = {
        name.removeprefix("attributes."): value
        for name, value in holder.items()
        if name.startswith("attributes.") and value is not None
    }
    return columns | object_in(given)


def _value(typed: Json | None) -> Any:
    typed = without_nulls(typed or {})
    if not typed:
        return None
    kind, value = next(iter(typed.items()))
    if kind.startswith("array"):
        return [_value(each) for each in value.get("values", ())]
    if kind.startswith("kvlist"):
        return _attributes({"attributes": value.get("values", [])})
    return int(value) if kind.startswith("int") else value
