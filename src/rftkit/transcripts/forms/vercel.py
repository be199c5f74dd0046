"""The spans of Vercel's AI SDK."""

from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms.attributes import nested
from rftkit.transcripts.forms.items import LoggedCall
from rftkit.transcripts.spellings.values import as_text, count_in, first_of, list_in, object_in


def is_model_call(attributes: Json) -> bool:
    return as_text(attributes.get("ai.operationId")).endswith((".doGenerate", ".doStream"))


def call_of(attributes: Json, request: Any, response: Any) -> LoggedCall:
    given = object_in(nested(attributes, "ai.response"))
    usage = object_in(nested(attributes, "gen_ai.usage"))
    calls = [{**call, "type": "tool-call"} for call in list_in(given.get("toolCalls"))]
    text = as_text(first_of(given, "text", "object"))
    if text or calls:
        parts = [text, *calls] if text else calls
        response = {"role": "assistant", "content": parts, "reasoning": given.get("reasoning")}
    return LoggedCall(
        attributes.get("ai.prompt.messages") or request,
        response,
        settings={
            "model": attributes.get("ai.model.id"),
            "tools": list_in(attributes.get("ai.prompt.tools")) or None,
        },
        served=as_text(given.get("model")),
        ending=as_text(given.get("finishReason")).replace("-", "_") or None,
        usage={name: count_in(count) for name, count in usage.items()},
    )
