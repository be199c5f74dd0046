"""Translates a logged call into chat."""

import re
from dataclasses import dataclass
from typing import Any

from rftkit.chat.messages import content_text
from rftkit.records import Json
from rftkit.sdk.capture.usage import usage_of
from rftkit.sources.rows import within_limits
from rftkit.transcripts.calls import effort_of
from rftkit.transcripts.formats import api_of, as_chat
from rftkit.transcripts.forms.items import LoggedCall
from rftkit.transcripts.replies import calls_of
from rftkit.transcripts.spellings.langchain import is_langchains
from rftkit.transcripts.spellings.messages import are_messages, joined, mended, with_output_as_text
from rftkit.transcripts.spellings.requests import chat_tools, has_chats_tools, plain_request
from rftkit.transcripts.spellings.responses import Response, response_in
from rftkit.transcripts.spellings.values import as_text, decoded, first_of, without_nulls

_RESPONSES_OWN = ("text", "conversation", "prompt")
# What Responses repeats of its request. Logs often have these only there.
_ECHOED = ("instructions", "tools", "previous_response_id", "max_output_tokens", *_RESPONSES_OWN)
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_WITHHELD = re.compile(
    r"\A(__REDACTED__|redacted-by-litellm|\[REDACTED\]|rea?dacted)\Z|\(litellm_truncated "
    r"|\A<truncated due to size|\A\{'annotations': .*'output_text'",
    re.DOTALL,
)
_NO_REQUEST = (
    "its request's messages were not logged, were cut short, or are in no form that is read"
)


class Garbled(ValueError):
    """The log does not say what was really sent, so the rest of its trace is in doubt too."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """A call as chat. `replies` has tools' results too, if the server ran the agent's loop.

    It goes on from the response with the id `previous`, if that is set, and `instructed` says
    whether the first of its `history` is instructions, which are not carried on.
    """

    history: list[Json]
    replies: list[Json]
    fields: Json
    served: str
    ending: str
    usage: Json | None
    id: str
    previous: str
    instructed: bool


def exchange_of(call: LoggedCall) -> Exchange:
    """Raises `ValueError` with the reason, if the call cannot be read."""
    if call.problem:
        raise ValueError(call.problem)
    request = _body_of(call.request)
    response = response_in(call.response)
    is_responses = isinstance(response.body.get("output"), list)
    echoed = {name: response.body.get(name) for name in _ECHOED} if is_responses else {}
    body = without_nulls(echoed) | without_nulls(call.settings) | without_nulls(request)
    body |= body.pop("extra_body", None) or {}
    previous = as_text(body.pop("previous_response_id", None))
    history, tools, options = _translated(within_limits(body))
    replies = _replies(response)
    if any(_WITHHELD.search(content_text(message)) for message in [*history, *replies]):
        raise Garbled("the log has text that is redacted, cut short or garbled")
    if history and what_it_says(history[-1:]) == what_it_says(replies):
        history.pop()  # It was logged after the agent had added the reply.
    is_anthropics = response.body.keys() & {"stop_reason", "stopReason"}
    if is_anthropics and history and history[-1]["role"] == "assistant":
        options["continue_final_message"] = True
    usage = usage_of(first_of(response.body, "usage", "usage_metadata")) or usage_of(call.usage)
    return Exchange(
        history,
        replies,
        {"model": as_text(first_of(body, "model", "model_name", "model_id")), "tools": tools}
        | options
        | effort_of(body),
        served=as_text(response.body.get("model")) or call.served,
        ending=_ending_of(response, call, body, usage),
        usage=usage,
        id=as_text(response.body.get("id")),
        previous=previous,
        instructed=bool(body.get("instructions")),
    )


def what_it_says(messages: list[Json]) -> list[object]:
    """What some messages have in common with any copy of them, however it was logged."""
    return [(each["role"], content_text(each).strip(), calls_of(each)) for each in messages]


def _body_of(given: Any) -> Json:
    request = decoded(given)
    if isinstance(request, list):
        request = {"messages": request}
    if not isinstance(request, dict):
        raise ValueError(_NO_REQUEST)
    if request.get("messages") is None and _is_responses_input(request.get("input")):
        return request
    messages = decoded(first_of(request, "messages", "input"))
    if isinstance(messages, list) and len(messages) == 1 and isinstance(messages[0], list):
        messages = messages[0]  # LangChain logs a batch.
    if not are_messages(messages):
        raise ValueError(_NO_REQUEST)
    # Langfuse's handler for LangChain adds each tool's definition as a message.
    if tools := [message["content"] for message in messages if _is_definition(message)]:
        messages = [message for message in messages if not _is_definition(message)]
        messages = [{"additional_kwargs": {}, **message} for message in messages]
        request = {**request, "tools": tools}
    return {**request, "messages": messages}


def _is_responses_input(given: Any) -> bool:
    """Some logs have chat's messages under that name."""
    if not are_messages(given):
        return given is not None
    return not any(
        item.get("role") == "tool" or item.get("tool_calls") or is_langchains(item)
        for item in given
    )


def _is_definition(message: Json) -> bool:
    content = message.get("content")
    is_spec = isinstance(content, dict) and bool(content.keys() & {"function", "name", "toolSpec"})
    return message.get("role") == "tool" and is_spec and not message.get("tool_call_id")


def _translated(body: Json) -> tuple[list[Json], list[Json], Json]:
    if "messages" not in body:
        if are_messages(body["input"]):
            body = {**body, "input": list(map(with_output_as_text, body["input"]))}
        return as_chat(body, "responses")
    if not isinstance(body.get("response_format"), dict) or "type" not in body["response_format"]:
        body = {**body, "response_format": None}  # LangChain logs only the name of a class.
    messages = body["messages"]
    if body.get("instructions") and messages[0].get("content") != body["instructions"]:
        messages = [{"role": "system", "content": body["instructions"]}, *messages]
    row = plain_request({**body, "messages": messages})
    if api_of(row) != "chat" and has_chats_tools(row):
        messages = as_chat({**row, "tools": None, "tool_choice": None}, api_of(row))[0]
        row = {**row, **chat_tools(row), "messages": messages, "system": None}
    history, tools, options = as_chat(row, api_of(row))
    if own := {name: body[name] for name in _RESPONSES_OWN if isinstance(body.get(name), dict)}:
        options |= as_chat({"input": ".", **own}, "responses")[2]
    return mended(history), tools, options


def _replies(response: Response) -> list[Json]:
    """One response's messages are one reply, unless a tool's result is between them."""
    if not response.messages:
        return [{"role": "assistant", "content": ""}]
    row = plain_request({"messages": response.messages})
    # In the other APIs, two texts are alternatives.
    is_responses = any(message.get("type") == "message" for message in response.messages)
    replies: list[Json] = []
    for message in mended(as_chat(row, api_of(row))[0]):
        if not (replies and replies[-1]["role"] == message["role"] == "assistant"):
            replies.append(message)
        elif is_responses:
            replies[-1] = joined(replies[-1], message)
    if replies[0]["role"] != "assistant":
        raise ValueError("its response does not begin with the assistant's reply")
    return replies


def _ending_of(
    response: Response, call: LoggedCall, body: Json, usage: dict[str, int] | None
) -> str:
    """Where the log keeps no ending, a call that did not fail is whole unless it met its limit."""
    if any(map(_is_refusal, response.messages)):
        return "refusal"
    if ending := response.ending or call.ending:
        return str(ending)
    limit = as_text(first_of(body, *_LIMITS))
    if usage and limit.isdecimal() and usage["completion_tokens"] >= int(limit):
        return "length"
    return "stop"


def _is_refusal(message: Json) -> bool:
    fields = message.get("kwargs") or message
    parts = fields["content"] if isinstance(fields.get("content"), list) else []
    holders = [fields, fields.get("additional_kwargs"), *parts]
    return any(isinstance(holder, dict) and holder.get("refusal") for holder in holders)
