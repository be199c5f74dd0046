"""The model call in a span's attributes, whichever convention they follow."""

from collections.abc import Iterator
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms import genai, openinference, vercel
from rftkit.transcripts.forms.items import LoggedCall, Tools
from rftkit.transcripts.spellings.values import (
    as_text,
    count_in,
    decoded,
    first_of,
    list_in,
    object_in,
)

_LANGFUSE = "langfuse.observation"


def is_model_call(attributes: Json) -> bool:
    return (
        attributes.get(f"{_LANGFUSE}.type") == "generation"
        or openinference.is_model_call(attributes)
        or vercel.is_model_call(attributes)
        or genai.is_model_call(attributes)
    )


def call_of(
    attributes: Json, events: list[tuple[str, Json]], request: Any = None, response: Any = None
) -> LoggedCall:
    """`request` and `response` are what Langfuse has already taken out of the attributes."""
    if f"{_LANGFUSE}.type" in attributes and f"{_LANGFUSE}.input" in attributes:
        return LoggedCall(
            attributes[f"{_LANGFUSE}.input"],
            attributes.get(f"{_LANGFUSE}.output"),
            settings=langfuse_settings(object_in(attributes.get(f"{_LANGFUSE}.model.parameters"))),
            served=as_text(attributes.get(f"{_LANGFUSE}.model.name")),
            usage=langfuse_usage(object_in(attributes.get(f"{_LANGFUSE}.usage_details"))),
        )
    if openinference.is_model_call(attributes):
        return openinference.call_of(attributes, request, response)
    if vercel.is_model_call(attributes):
        return vercel.call_of(attributes, request, response)
    return genai.call_of(attributes, events, request, response)


def agents_tools(attributes: Json, trace: str) -> Iterator[Tools]:
    if tools := list_in(attributes.get(genai.TOOLS)):
        yield Tools(trace, tools)


def langfuse_settings(parameters: Json) -> Json:
    """Langfuse keeps a parameter that is not a number as text."""
    if openinference.are_echoed(parameters):
        return {}
    flags = {"true": True, "false": False, "None": None}
    return {
        name: flags.get(value, decoded(value)) if isinstance(value, str) else value
        for name, value in parameters.items()
    }


def langfuse_usage(counts: Json) -> Json:
    """Its `input` leaves out the cached tokens, which have counts of their own."""
    sums = {
        f"{side}_tokens": sum(
            count_in(count) or 0 for name, count in counts.items() if name.partition("_")[0] == side
        )
        for side in ("input", "output")
    }
    return counts if first_of(counts, "input", "output") is None else sums
