"""Langfuse's traces, observations and scores: from its API, its pages and its blob exports."""

import re
from collections.abc import Iterator
from dataclasses import replace

from rftkit.records import Json
from rftkit.transcripts.forms import spans
from rftkit.transcripts.forms.items import (
    FAILED_CALL,
    OTHER_SPAN,
    Alias,
    FailedTrace,
    Item,
    LoggedScore,
    Passed,
    Unread,
)
from rftkit.transcripts.spellings.ratings import number_in
from rftkit.transcripts.spellings.values import (
    as_text,
    first_of,
    list_in,
    object_in,
    seconds_of,
    without_nulls,
)

NAME = "Langfuse"

_CAPITAL = re.compile("[A-Z]")
_BARE_TRACE = Passed("Langfuse traces without their observations, which hold the model calls")
_OWN_CALL = Passed("calls that Langfuse made itself, such as its judges'")
_OWN_LISTS = ("input", "output", "tags", "traceTags", "trace_tags", "observations", "scores")


def recognises(row: Json) -> bool:
    if row.keys() & {"observations", "bookmarked"} and row.keys() & {"trace", "timestamp"}:
        return True
    if not row.keys() & {"traceId", "trace_id", "dataType", "data_type"}:
        return False
    row = _snake_case(row)
    return _is_observation(row) or _is_score(row)


def read(row: Json) -> Iterator[Item]:
    columns = _score_columns(row)
    row = _snake_case(row)
    if columns and not row.get("scores"):
        row["scores"] = columns
    if _is_score(row):
        yield _score(row, "")
    elif _is_observation(row):
        yield from _observation(row, {})
    else:
        trace = row | _snake_case(object_in(row.get("trace")))
        observations = _objects(row.get("observations"))
        if not observations:
            yield _BARE_TRACE
        for observation in observations:
            yield from _observation(observation, trace)
        yield Alias(as_text(trace.get("session_id")), as_text(trace.get("id")))
        yield from _scores(trace, as_text(trace.get("id")))


def _score_columns(row: Json) -> Json:
    """The pages' export has a column for each score, which holds a list of its values."""
    return {
        name: values
        for name, values in row.items()
        if name not in _OWN_LISTS
        and isinstance(values, list)
        and any(number_in(value) is not None for value in values)
    }


def _snake_case(row: Json) -> Json:
    """The API writes `traceId` where the blob exports write `trace_id`."""
    return {_CAPITAL.sub(r"_\g<0>", name).lower(): value for name, value in row.items()}


def _is_observation(row: Json) -> bool:
    return {"trace_id", "start_time"} <= row.keys() and str(row.get("type")).isupper()


def _is_score(row: Json) -> bool:
    return {"name", "data_type"} <= row.keys() or {"name", "value", "trace_id"} <= row.keys()


def _objects(value: object) -> list[Json]:
    """A list of traces has only the ids of each one's observations and scores."""
    return [_snake_case(each) for each in list_in(value) if isinstance(each, dict)]


def _scores(holder: Json, trace: str) -> Iterator[Item]:
    for score in _objects(holder.get("scores")):
        yield _score(score, trace)
    # A table's export has an object of them, with a list of values for each name.
    for name, values in object_in(holder.get("scores")).items():
        for at, value in enumerate(values if isinstance(values, list) else [values]):
            yield LoggedScore(trace, name, value, part=f"{holder.get('id')}/{at}")


def _score(score: Json, trace: str) -> LoggedScore | Unread:
    name = as_text(score["name"])
    if score.get("data_type") in ("TEXT", "CORRECTION"):  # Their number is always 0.
        return Unread([f"{name} (a score that is no number)"])
    subject = _snake_case(object_in(score.get("subject")))
    if subject:
        score = {
            **score,
            "trace_id": subject.get("trace_id"),
            f"{subject['kind']}_id": subject["id"],
        }
    # A category's number is 0 unless its configuration gives one.
    is_word = score.get("data_type") == "CATEGORICAL" and not score.get("config_id")
    return LoggedScore(
        as_text(first_of(score, "trace_id", "session_id", "observation_id")) or trace,
        name,
        first_of(score, "string_value", "value") if is_word else score.get("value"),
        seconds_of(first_of(score, "updated_at", "timestamp")),
        # One reviewer's score does not replace another's.
        as_text(score.get("observation_id")) + as_text(score.get("author_user_id")),
    )


def _observation(observation: Json, trace: Json) -> Iterator[Item]:
    trace_id = as_text(observation.get("trace_id") or trace.get("id"))
    parent = as_text(observation.get("parent_observation_id"))
    has_failed = observation.get("level") == "ERROR"
    attributes = object_in(object_in(observation.get("metadata")).get("attributes"))
    yield from _scores(observation, trace_id)
    if observation.get("type") != "GENERATION":
        if has_failed and not parent:
            yield FailedTrace(trace_id)
        yield from spans.agents_tools(attributes, trace_id)
        yield OTHER_SPAN
    elif as_text(observation.get("environment")).startswith("langfuse-"):
        yield _OWN_CALL
    elif has_failed:
        yield FAILED_CALL
    else:
        call = spans.call_of(attributes, [], observation.get("input"), observation.get("output"))
        parameters = object_in(observation.get("model_parameters"))
        counts = object_in(observation.get("usage_details") or observation.get("usage"))
        model = first_of(observation, "model", "provided_model_name")
        yield replace(
            call,
            id=as_text(observation.get("id")),
            trace=trace_id,
            parent=parent,
            session=as_text(observation.get("session_id") or trace.get("session_id")),
            started=seconds_of(observation.get("start_time")),
            ended=seconds_of(observation.get("end_time")),
            settings=spans.langfuse_settings(parameters) | without_nulls(call.settings),
            served=call.served or as_text(model),
            usage=spans.langfuse_usage(counts),
        )
