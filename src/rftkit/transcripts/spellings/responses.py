"""Finds the reply in a logged response, whichever API or framework wrote it."""

from dataclasses import dataclass, replace
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.spellings import langchain
from rftkit.transcripts.spellings.messages import are_messages, is_message
from rftkit.transcripts.spellings.values import as_text, decoded, first_of, list_in, object_in
from rftkit_adapters._streams import ENDING_FIELDS

_ENVELOPES = (
    "candidates",
    "parts",
    "tool_calls",
    "toolCalls",
    "toolCallId",
    "usage",
    *ENDING_FIELDS,
)
_UNFINISHED = "unfinished"
_BLOCKS = ("text", "tool_use", "thinking", "redacted_thinking")


@dataclass(frozen=True, slots=True)
class Response:
    """`messages` may go on past the first reply. `ending` is None if the log has no such field.

    `body` has the other fields, if the response is an API's own.
    """

    messages: list[Json]
    ending: str | None
    body: Json


def is_whole_response(value: Any) -> bool:
    """Whether this is all that an API or LangChain returned, and not only its message."""
    if not isinstance(value, dict):
        return False
    return (
        any(isinstance(value.get(name), list) for name in ("choices", "generations"))
        or (isinstance(value.get("output"), list) and bool(value.keys() & {"status", "object"}))
        or "message" in object_in(value.get("output"))
        or {"content", "stop_reason"} <= value.keys()
    )


def response_in(given: Any) -> Response:
    """Raises `ValueError` with the reason, if there is no reply in it."""
    value = _joined(given, decoded(given))
    if are_messages(value):
        # Several that each have an ending are alternatives.
        is_choice = all(message.get("finish_reason") for message in value)
        messages = value[:1] if is_choice else value
        return Response(messages, _ending(messages[-1]), {})
    if is_whole_response(value):
        response = _from_api(value)
        return replace(response, ending="content_filter") if _is_blocked(given) else response
    if is_message(value):
        return Response([value], _ending(value), {})
    if (
        isinstance(value, list)
        and value
        and all(object_in(b).get("type") in _BLOCKS for b in value)
    ):
        return Response([{"role": "assistant", "content": value}], None, {})
    inner = first_of(object_in(value), "message", "messages")
    # A model's own JSON often has a text under `message`.
    if inner and (_is_envelope(value) or is_message(inner) or are_messages(inner)):
        return Response(response_in(inner).messages, _ending(value), value)
    if isinstance(value, dict) and value.keys() in ({"output"}, {"outputs"}):
        return response_in(*value.values())
    if isinstance(given, str) and given and not _is_envelope(value):
        return Response([{"role": "assistant", "content": given}], None, {})
    raise ValueError("its response was not logged, or is in no form that is read")


def _is_blocked(given: Any) -> bool:
    """InvokeModel ends a guardrail's stock answer normally, and says so in a field of its own."""
    events = list_in(given) or [given]
    return any(object_in(e).get("amazon-bedrock-guardrailAction") == "INTERVENED" for e in events)


def _is_envelope(value: Any) -> bool:
    """Whether a text's JSON is some other API's response, and not what the model wrote."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & _ENVELOPES)


def _joined(given: Any, value: Any) -> Any:
    """The response that a stream's events add up to. Anything else is returned as it is."""
    # Only now, as it imports OpenAI's client, which would delay every run's start.
    from rftkit_adapters import _streams

    if isinstance(given, str) and given.startswith(("data:", "event:")):
        value = list(_streams.sse_data(given))
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        return value
    first = value[0]
    if "choices" in first:
        return _streams.chat(value)
    if "messageStart" in first:
        return _with_texts_joined(_streams.converse(value))
    if first.get("type") == "message_start":
        return _streams.messages(value)
    if first.get("type") == "response.created":
        return _streams.responses(value)
    return value


def _with_texts_joined(body: Json) -> Json:
    """A stream may number each piece of one text as a block, and a client shows them unbroken."""
    blocks: list[Json] = []
    for block in body["output"]["message"]["content"]:
        if blocks and "text" in blocks[-1] and "text" in block:
            blocks[-1] = {"text": blocks[-1]["text"] + block["text"]}
        else:
            blocks.append(block)
    return body | {"output": {"message": {"role": "assistant", "content": blocks}}}


def _from_api(body: Json) -> Response:
    if body.get("generations"):
        return _from_langchain(body)
    if body.get("choices"):
        choice = body["choices"][0]
        if not choice.get("message"):
            raise ValueError("it is a completion of text, and not a chat")
        # A stream that broke off has chunks with no ending.
        is_stream = str(body.get("object")).endswith("chunk")
        ending = _ending(choice) or (_UNFINISHED if is_stream else None)
        return Response([{**choice["message"], "role": "assistant"}], ending, body)
    if isinstance(body.get("output"), list):
        reason = object_in(body.get("incomplete_details")).get("reason")
        return Response(body["output"], reason or body.get("status", "stop") or _UNFINISHED, body)
    if "stop_reason" in body:
        return Response([{"role": "assistant", "content": body["content"]}], _ending(body), body)
    if isinstance(body.get("output"), dict):
        router = object_in(object_in(body.get("trace")).get("promptRouter"))
        fields = {**body, "model": router.get("invokedModelId")}
        return Response([body["output"]["message"]], _ending(body), fields)
    raise ValueError("its response holds no reply")


def _from_langchain(result: Json) -> Response:
    generation = result["generations"][0]
    generation = generation[0] if isinstance(generation, list) else generation
    if not generation.get("message"):
        raise ValueError("it is a completion of text, and not a chat")
    message = langchain.fields_of(generation["message"])
    account = object_in(generation.get("generation_info")) | message.get("response_metadata", {})
    body = {
        "model": first_of(account, "model_name", "model", "model_id"),
        "usage": message.get("usage_metadata") or account.get("token_usage"),
    }
    ending = first_of(account, "normalized_finish_reason", *ENDING_FIELDS, "status")
    return Response([generation["message"]], ending, body)


def _ending(holder: Json) -> str | None:
    """An ending that is null tells of a reply that did not finish, unlike none at all."""
    if not holder.keys() & ENDING_FIELDS:
        account = object_in(langchain.fields_of(holder).get("response_metadata"))
        return as_text(first_of(account, *ENDING_FIELDS)) or None
    return as_text(first_of(holder, *ENDING_FIELDS)) or _UNFINISHED
