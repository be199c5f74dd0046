"""Gives the small model's completion to OpenAI's client, in the form that its call asked for."""

import functools
import importlib
import json
from collections.abc import Mapping
from typing import Any

import openai
from openai._models import FinalRequestOptions

from rftkit_adapters import _chat_reply, _clients, _responses_reply, _responses_request, _routing
from rftkit_adapters._request_reader import Json

# httpx or httpx2, whichever this release of OpenAI's client is built on.
_http: Any = importlib.import_module(openai.DefaultHttpxClient.__mro__[1].__module__.split(".")[0])

_CHAT = "/chat/completions"
_RESPONSES = "/responses"


def body_of(options: FinalRequestOptions) -> Json:
    """The fields that OpenAI's client would send."""
    body = options.json_data if isinstance(options.json_data, Mapping) else {}
    fields = {**body, **(options.extra_json or {})}
    return {k: v for k, v in fields.items() if not isinstance(v, openai.Omit | openai.NotGiven)}


def chat_request(url: str, body: Json) -> Json | None:
    path = url.partition("?")[0]
    if path.endswith(_RESPONSES):
        return _responses_request.to_chat(body)
    return body if path.endswith(_CHAT) else None


def http_reply(url: str, body: Json, completion: Json) -> Json:
    """The arguments for the `Response` that a server would have sent for this request."""
    is_responses = url.partition("?")[0].endswith(_RESPONSES)
    whole = completion
    if is_responses:
        whole = _responses_reply.to_response(completion, _responses_request.to_chat(body) or {})
    if not body.get("stream"):
        return {"status_code": 200, "json": whole}
    if is_responses:
        events = _responses_reply.events(whole)
        lines = [f"event: {event['type']}\ndata: {json.dumps(event)}" for event in events]
    else:
        with_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        lines = [f"data: {json.dumps(each)}" for each in _chat_reply.chunks(whole, with_usage)]
        lines.append("data: [DONE]")
    text = "".join(f"{line}\n\n" for line in lines)
    return {"status_code": 200, "text": text, "headers": {"content-type": "text/event-stream"}}


def answer(cast_to: Any, options: FinalRequestOptions, **kwargs: Any) -> Any:
    """`OpenAI.request`, answered with the completion that is being kept."""
    return _client(openai.OpenAI).request(cast_to, _local(options), **kwargs)


async def answer_async(cast_to: Any, options: FinalRequestOptions, **kwargs: Any) -> Any:
    return await _client(openai.AsyncOpenAI).request(cast_to, _local(options), **kwargs)


def _local(options: FinalRequestOptions) -> FinalRequestOptions:
    """The same call, with only what decides the form of its reply."""
    body = body_of(options)
    body.pop("messages", None)
    return options.model_copy(update={"json_data": body, "extra_json": None, "max_retries": 0})


@functools.cache
def _client(client_type: Any) -> Any:
    """Its transport is a function, so it parses as the agent's client does, with no network."""
    http_type = _http.AsyncClient if client_type is openai.AsyncOpenAI else _http.Client
    http = http_type(transport=_http.MockTransport(_respond), trust_env=False)
    return client_type(api_key=_clients.NO_KEY, base_url=_clients.NO_URL, http_client=http)


def _respond(request: Any) -> Any:
    completion = _routing.kept_completion()
    assert completion is not None
    return _http.Response(**http_reply(request.url.path, json.loads(request.content), completion))
