"""The adapter for boto3's `bedrock-runtime` client, and anything built on one."""

import base64
import functools
import inspect
import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote

from rftkit import Rollout, rollout_for_model_call
from rftkit.errors import UsageError
from rftkit_adapters._extras import needs_extra

with needs_extra("bedrock"):
    import openai
    from botocore.client import BaseClient
    from botocore.exceptions import EndpointConnectionError, ReadTimeoutError

    from rftkit_adapters import (
        _aws_replies,
        _capture,
        _converse,
        _messages_call,
        _messages_reply,
        _messages_request,
        _provider,
        _routing,
        _sending,
        _streams,
    )
    from rftkit_adapters._request_reader import Json, Refusal

__all__ = ["wrap_client"]

Client = TypeVar("Client")

_CONVERSE = ("Converse", "ConverseStream")
_INVOKE = ("InvokeModel", "InvokeModelWithResponseStream")
# `invoke_model` also serves these models, which write no text.
_NOT_TEXT = re.compile(r"embed|rerank|titan-image|nova-canvas|\bstability\.")
_MODEL_ID = re.compile(r"/model/([^/]+)/[^/]+$")
_ATTEMPTS = {"legacy": 5, "standard": 3, "adaptive": 3}


def wrap_client(client: Client) -> Client:
    """A copy of `client` whose Converse and Anthropic calls go to the policy during a rollout.

    In production it behaves as `client` does, unless routing is on.
    One copy can serve any number of rollouts.
    """
    given: Any = client
    if (
        not isinstance(given, BaseClient)
        or given.meta.service_model.service_id != "Bedrock Runtime"
    ):
        raise UsageError(
            f'wrap_client takes boto3.client("bedrock-runtime"), not {type(client).__name__}.'
        )
    if inspect.iscoroutinefunction(given._make_request):
        raise UsageError(
            "wrap_client takes boto3's client, not aiobotocore's. Call it with asyncio.to_thread."
        )
    if isinstance(client, _Routed):
        return client
    base: type = type(client)
    wrapped: Client = object.__new__(type(base.__name__, (_Routed, base), {}))
    vars(wrapped).update(vars(client))
    return wrapped


class _Routed:
    """A mixin that routes model calls to the policy.

    botocore calls `_make_request` once it has checked and serialised a request, and before it
    looks for credentials.
    """

    def _make_api_call(self: Any, operation: str, params: Json) -> Any:
        as_usual = functools.partial(super()._make_api_call, operation, params)  # type: ignore[misc]
        # A body that is a file could not be read a second time.
        if operation in (*_CONVERSE, *_INVOKE) and not hasattr(params.get("body"), "read"):
            return _provider.call(as_usual)
        return as_usual()

    def _make_request(self: Any, operation: Any, request: Json, context: Json) -> Any:
        send = functools.partial(super()._make_request, operation, request, context)  # type: ignore[misc]

        def as_usual() -> _aws_replies.AwsReply:
            http, parsed = send()
            if (sending := _sending.current()) and http.status_code == 200:
                _note(sending, operation.name, request, http, parsed)
            return http, parsed

        if not _is_for_a_text_model(operation.name, request):
            return as_usual()
        if not (rollout := rollout_for_model_call()):
            return _routed(operation, request, as_usual)
        try:
            return _answer(rollout, operation, request, self.meta.config)
        except _messages_call.CallFailed as failure:
            return _aws_replies.error_reply(operation, failure)
        except openai.APIConnectionError as error:
            timed_out = isinstance(error, openai.APITimeoutError)
            kind = ReadTimeoutError if timed_out else EndpointConnectionError
            raise kind(endpoint_url=rollout.base_url, error=error) from error


def _is_for_a_text_model(operation: str, request: Json) -> bool:
    if operation in _INVOKE:
        return not _NOT_TEXT.search(_model_id(request))
    return operation in (*_CONVERSE, "CountTokens")


def _model_id(request: Json) -> str:
    found = _MODEL_ID.search(request["url_path"])
    return unquote(found[1]) if found else ""


def _note(
    sending: _sending.Sending, operation: str, request: Json, http: Any, parsed: Json
) -> None:
    """Captures a production call. Of `invoke_model`'s bodies, only Anthropic's can be read."""
    sent = request["body"]
    sent = sent.encode() if isinstance(sent, str) else sent
    is_messages = operation in _INVOKE and isinstance(sent, bytes) and b"anthropic_version" in sent

    def body() -> Json:
        return {**json.loads(sent), "model": _model_id(request)}

    if operation == "Converse":
        sending.note("converse", body, lambda: json.loads(http.content))
    elif operation == "ConverseStream":
        stream = sending.note_stream("converse", body, _streams.converse)
        _capture.tee(parsed["stream"], "_parse_event", stream.keep)
    elif is_messages and operation == "InvokeModel":
        stream = sending.note_stream("messages", body, _capture.whole_json)
        _capture.tee(http.raw, "read", stream.keep)
    elif is_messages:
        stream = sending.note_stream("messages", body, lambda e: _streams.messages(_unpacked(e)))
        _capture.tee(parsed["body"], "_parse_event", stream.keep)


def _unpacked(events: list[Json]) -> Iterator[Json]:
    return (json.loads(event["chunk"]["bytes"]) for event in events if "chunk" in event)


def _routed(
    operation: Any, request: Json, as_usual: Callable[[], _aws_replies.AwsReply]
) -> _aws_replies.AwsReply:
    started = time.monotonic()

    def chat_request() -> Json | None:
        # A body that is a file could not be read a second time.
        if operation.name == "CountTokens" or hasattr(request["body"], "read"):
            return None
        messages = _messages_body(operation.name, _body(request))
        return _messages_request.to_chat(messages) | {"model": _model_id(request)}

    def answer(completion: Json) -> _aws_replies.AwsReply:
        return _reply(operation, _body(request), _messages_reply.to_message(completion), started)

    return _routing.call(chat_request, answer, as_usual)


def _answer(rollout: Rollout, operation: Any, request: Json, config: Any) -> _aws_replies.AwsReply:
    started, streams = time.monotonic(), operation.has_event_stream_output
    with _messages_call.refusals(rollout):
        body = _body(request)
        messages = _messages_body(operation.name, body)
    messages |= {"model": _model_id(request), "stream": streams or None}
    attempts = config.retries.get("total_max_attempts") or _ATTEMPTS[config.retries["mode"]]
    counts = operation.name == "CountTokens"
    reply = _messages_call.MessagesCall(
        rollout, messages, counts, config.read_timeout, attempts - 1
    ).send()
    if counts:
        return _aws_replies.json_reply(operation, {"inputTokens": reply["input_tokens"]})
    return _reply(operation, body, reply, started)


def _reply(operation: Any, body: Json, message: Json, started: float) -> _aws_replies.AwsReply:
    milliseconds = round(1000 * (time.monotonic() - started))
    if operation.name in _INVOKE:
        return _invoke_reply(operation, message, milliseconds)
    whole = _converse.reply(body, message, milliseconds)
    if operation.has_event_stream_output:
        return _aws_replies.stream_reply(operation, _converse.events(whole))
    return _aws_replies.json_reply(operation, whole)


def _body(request: Json) -> Json:
    if any("guardrailidentifier" in name.lower() for name in request["headers"]):
        raise Refusal("guardrailIdentifier", _converse.NO_GUARDRAILS)
    if ":prompt/" in _model_id(request):
        raise Refusal("modelId", _converse.STORED_PROMPTS)
    body = request["body"]
    return _messages_call.parse_body(body.read() if hasattr(body, "read") else body)


def _messages_body(operation: str, body: Json) -> Json:
    """The request in Anthropic's Messages format."""
    if operation in _CONVERSE:
        return _converse.to_messages(body)
    if operation == "CountTokens":
        if "converse" in body["input"]:
            return _converse.to_messages(body["input"]["converse"])
        body = _messages_call.parse_body(base64.b64decode(body["input"]["invokeModel"]["body"]))
    if not {"anthropic_version", "messages"} <= body.keys():
        raise Refusal(
            "body",
            "only Anthropic's, with `anthropic_version` and `messages`, can go to the policy. Use "
            "`converse`. If the call is meant to stay out of training, put it inside "
            "`with rftkit.untrained():`.",
        )
    return body


def _invoke_reply(operation: Any, message: Json, milliseconds: int) -> _aws_replies.AwsReply:
    read, written = message["usage"]["input_tokens"], message["usage"]["output_tokens"]
    if operation.has_event_stream_output:
        metrics = {"inputTokenCount": read, "outputTokenCount": written}
        metrics |= dict.fromkeys(("invocationLatency", "firstByteLatency"), milliseconds)
        return _aws_replies.stream_reply(operation, _chunks(message, metrics))
    headers = {
        "x-amzn-bedrock-input-token-count": str(read),
        "x-amzn-bedrock-output-token-count": str(written),
        "x-amzn-bedrock-invocation-latency": str(milliseconds),
    }
    return _aws_replies.json_reply(operation, message, headers)


def _chunks(message: Json, metrics: Json) -> Iterator[tuple[str, Json]]:
    for event in _messages_reply.events(message):
        if event["type"] == "message_stop":
            event["amazon-bedrock-invocationMetrics"] = metrics
        yield "chunk", {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}
