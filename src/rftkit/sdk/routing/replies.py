"""Reads the small model's reply, and checks that the agent could use it."""

import json
import math
import secrets
import string
from dataclasses import dataclass

from rftkit.chat.formats import calls_in_text, has_malformed_call, unread_thinking
from rftkit.chat.messages import chat_completion, function_of, parsed_arguments, unquoted
from rftkit.records import Json
from rftkit.sdk.capture import endings
from rftkit.sdk.routing.reasons import HandOver, Reason

# Production may be sent this call in its history, and Mistral takes no other kind of id.
_ID_LETTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9


@dataclass(frozen=True, slots=True)
class ServerReply:
    """`stop_text` is the stop text that ended it, where the server says."""

    model: str
    content: str
    calls: list[Json]
    ending: str | None
    stop_text: str | None
    logprobs: list[float]
    prompt_tokens: int
    completion_tokens: int


def parse_reply(body: bytes) -> ServerReply:
    """Raises `ValueError` if this is no chat completion."""
    try:
        reply = json.loads(body)
        choice = reply["choices"][0]
        message = choice["message"]
        usage = reply.get("usage") or {}
        entries = (choice.get("logprobs") or {}).get("content") or ()
        logprobs = [float(entry["logprob"]) for entry in entries]
        content = message.get("content") or ""
        content.encode()  # It must be text that can be sent on.
        stop_text = choice.get("stop_reason")
        return ServerReply(
            model=str(reply.get("model") or "small model"),
            content=content,
            calls=[unquoted(call) for call in message.get("tool_calls") or ()],
            ending=str(choice["finish_reason"]) if choice.get("finish_reason") else None,
            stop_text=stop_text if isinstance(stop_text, str) else None,
            logprobs=[] if any(map(math.isnan, logprobs)) else logprobs,
            prompt_tokens=int(usage.get("prompt_tokens") or 0),
            completion_tokens=int(usage.get("completion_tokens") or 0),
        )
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        raise ValueError("its reply is not a chat completion") from None


def completion_of(reply: ServerReply, request: Json) -> Json:
    """What the agent gets. Raises `HandOver` unless the reply is whole and well formed.

    Thinking is left out, as a provider refuses thoughts in the history that it did not sign.
    """
    if not endings.is_whole(reply.ending):
        raise HandOver(Reason.CUT_OFF)
    calls = [_checked_call(call, request.get("tools", [])) for call in reply.calls]
    if not (_obeys_tool_choice(calls, request) and _is_plain_text(reply.content, request)):
        raise HandOver(Reason.MALFORMED)
    content = reply.content if reply.content.strip() else None
    if not calls and not (content and _has_asked_format(content, request)):
        raise HandOver(Reason.MALFORMED)
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = calls
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    if reply.stop_text:
        choice["stop_reason"] = reply.stop_text
    return chat_completion(reply.model, choice, reply.prompt_tokens, reply.completion_tokens)


def _checked_call(call: Json, tools: list[Json]) -> Json:
    """A call of a tool that was offered, with the arguments that the tool requires."""
    given = call.get("function") or {}
    arguments = parsed_arguments(given)
    function = function_of(given.get("name"), arguments)
    offered = [tool["function"] for tool in tools if tool["function"]["name"] == given.get("name")]
    if not (function and offered and _has_required(arguments, offered[0].get("parameters"))):
        raise HandOver(Reason.MALFORMED)
    id_ = "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH))
    return {"id": id_, "type": "function", "function": function}


def _has_required(value: object, schema: Json | None) -> bool:
    required = (schema or {}).get("required") or ()
    return all(isinstance(value, dict) and name in value for name in required)


def _obeys_tool_choice(calls: list[Json], request: Json) -> bool:
    choice = request.get("tool_choice", "auto")
    names = [call["function"]["name"] for call in calls]
    if len(names) > 1 and request.get("parallel_tool_calls") is False:
        return False
    if isinstance(choice, str):
        return {"none": not names, "required": bool(names)}.get(choice, True)
    if allowed := choice.get("allowed_tools"):
        is_enough = bool(names) or allowed["mode"] == "auto"
        return is_enough and set(names) <= {tool["function"]["name"] for tool in allowed["tools"]}
    return set(names) == {choice["function"]["name"]}


def _is_plain_text(content: str, request: Json) -> bool:
    """A server that lacks the model's parsers leaves its calls and its thinking in the text."""
    if unread_thinking(content):
        return False
    if "tools" not in request:  # The agent may read calls out of the text by itself.
        return True
    return not (calls_in_text(content)[1] or has_malformed_call({"content": content}))


def _has_asked_format(content: str, request: Json) -> bool:
    wanted = request.get("response_format") or {}
    if wanted.get("type") not in ("json_object", "json_schema"):
        return True
    value = parsed_arguments({"arguments": content})
    return value is not None and _has_required(value, wanted.get("json_schema", {}).get("schema"))
