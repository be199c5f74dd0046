"""The adapter for Anthropic's Python clients, those for Bedrock and other clouds included."""

import functools
import importlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from rftkit import rollout_for_model_call
from rftkit.errors import UsageError
from rftkit_adapters._extras import needs_extra

with needs_extra("anthropic"):
    import anthropic
    import openai
    from anthropic._base_client import AsyncAPIClient, SyncAPIClient
    from anthropic._resource import AsyncAPIResource, SyncAPIResource

    from rftkit_adapters import (
        _capture,
        _clients,
        _messages_call,
        _messages_reply,
        _messages_request,
        _policy,
        _provider,
        _routing,
    )
    from rftkit_adapters._request_reader import Json, Refusal

__all__ = ["wrap_client"]

Client = TypeVar("Client", bound=SyncAPIClient | AsyncAPIClient)

# httpx or httpx2, whichever this release of Anthropic's client is built on.
_http: Any = importlib.import_module(anthropic.DefaultHttpxClient.__mro__[1].__module__)

_SERVED = re.compile(r"/v1/messages(/count_tokens)?$")
# Routes where Anthropic runs a model later, or on state of its own.
_UNSUPPORTED = re.compile(
    r"/v1/(complete|messages/batches|dreams|sessions(/[^/]+/events)?|deployments/[^/]+/run)$"
)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def wrap_client(client: Client) -> Client:
    """A copy of `client` whose Messages calls go to the policy during a rollout.

    In production it behaves as `client` does, unless routing is on.
    One copy can serve any number of rollouts.
    """
    if not isinstance(client, SyncAPIClient | AsyncAPIClient):
        raise UsageError(
            "wrap_client takes one of Anthropic's clients, such as Anthropic or "
            f"AsyncAnthropicBedrock, not {type(client).__name__}."
        )
    base: type = type(client)
    wrapped: Client = client if isinstance(client, _Routed) else _copy(client, _routed_type(base))
    return wrapped


def _copy(client: Any, kind: type) -> Any:
    """`client` as a `kind`. Resources such as `messages` are bound to the client that made them."""
    copy: Any = object.__new__(kind)
    for name, value in vars(client).items():
        if not isinstance(getattr(kind, name, None), functools.cached_property):
            vars(copy)[name] = value
    for name, value in vars(copy).items():
        if isinstance(value, SyncAPIResource | AsyncAPIResource):
            vars(copy)[name] = type(value)(copy)
    if getattr(copy, "_middleware_chain", None):  # So is the chain of its middleware.
        copy._middleware_chain = copy._build_middleware_chain()
    return copy


@functools.cache
def _routed_type(base: type) -> type:
    """A subclass, so that `isinstance` holds."""
    mixin = _RoutedAsync if issubclass(base, AsyncAPIClient) else _RoutedSync
    return type(base.__name__, (mixin, base), {"_production_type": base})


class _Routed(_capture.CapturesReplies):
    """A mixin that routes model calls to the policy. Every HTTP call passes through `request`."""

    _production_type: type

    def copy(self, **options: Any) -> Any:
        # Anthropic's client hands its credential provider on only if it is no subclass.
        return wrap_client(_copy(self, self._production_type).copy(**options))

    with_options = copy

    def _relay_for(self: Any, options: Any) -> Callable[..., Any] | None:
        """A `request` that takes this call to the policy, or None if it is production's.

        The relay has none of this client's credentials, signing or hooks, and no network.
        """
        if not (rollout := rollout_for_model_call()):
            return None
        path = options.url.partition("?")[0]
        limits = {"timeout": self.timeout, "max_retries": self.max_retries}
        if middleware := getattr(self, "middleware", None):  # It may change the prompt.
            limits["middleware"] = middleware
        relay = _relay(isinstance(self, AsyncAPIClient)).with_options(**limits)
        # The SDK knows the error of a closed rollout by this address.
        url = rollout.base_url + path[path.index("/v1/") :].removeprefix("/v1")
        return functools.partial(relay.request, options=options.model_copy(update={"url": url}))

    def _chat_request(self, options: Any) -> Json | None:
        """The call for the small model. Middleware may change the prompt, or must see the reply."""
        is_message = options.url.partition("?")[0].endswith("/v1/messages")
        if not is_message or getattr(self, "middleware", None):
            return None
        body = _as_sent(options.json_data | (options.extra_json or {}))
        return _messages_request.to_chat(body) | {"model": body.get("model")}


class _RoutedSync(_Routed):
    def request(self, cast_to: Any, options: Any, **kwargs: Any) -> Any:
        as_usual = functools.partial(super().request, cast_to, options, **kwargs)  # type: ignore[misc]
        if not _is_model_call(options):
            return as_usual()
        if relay := self._relay_for(options):
            return relay(cast_to, **kwargs)
        return _routing.call(
            lambda: self._chat_request(options),
            lambda _: _relay(False).request(cast_to, _without_prompt(options), **kwargs),
            lambda: _provider.call(as_usual),
        )


class _RoutedAsync(_Routed):
    async def request(self, cast_to: Any, options: Any, **kwargs: Any) -> Any:
        as_usual = functools.partial(super().request, cast_to, options, **kwargs)  # type: ignore[misc]
        if not _is_model_call(options):
            return await as_usual()
        if relay := self._relay_for(options):
            return await relay(cast_to, **kwargs)
        return await _routing.call_async(
            lambda: self._chat_request(options),
            lambda _: _relay(True).request(cast_to, _without_prompt(options), **kwargs),
            lambda: _provider.call_async(as_usual),
        )


def _as_sent(value: Any) -> Any:
    """A request as JSON. It raises for an iterator or a file, which only production may read."""
    if isinstance(value, Mapping):
        unset = anthropic.Omit, anthropic.NotGiven
        return {name: _as_sent(each) for name, each in value.items() if not isinstance(each, unset)}
    if isinstance(value, list | tuple):
        return list(map(_as_sent, value))
    if isinstance(value, str | int | float | None):
        return value
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)


def _without_prompt(options: Any) -> Any:
    """For a call whose reply is already made, and only has to be parsed."""
    body = {"stream": options.json_data.get("stream") is True}
    return options.model_copy(update={"json_data": body, "extra_json": None, "max_retries": 0})


def _is_model_call(options: Any) -> bool:
    path = options.url.partition("?")[0]
    generates = _SERVED.search(path) or _UNSUPPORTED.search(path)
    return options.method.lower() == "post" and bool(generates)


@functools.cache
def _relay(is_async: bool) -> Any:
    """A client of Anthropic's whose transport is a function, so that it parses and retries."""
    settings: Json = {"api_key": _clients.NO_KEY, "base_url": _clients.NO_URL}
    if is_async:
        http = _http.AsyncClient(transport=_http.MockTransport(_answer_async))
        return anthropic.AsyncAnthropic(**settings, http_client=http)
    http = _http.Client(transport=_http.MockTransport(_answer))
    return anthropic.Anthropic(**settings, http_client=http)


def _answer(request: Any) -> Any:
    if completion := _routing.kept_completion():
        return _kept_response(request, completion)
    try:
        with _call_for(request) as call:
            return _response(call.send(), call.streams)
    except _messages_call.CallFailed as failure:
        return _error_response(failure)


async def _answer_async(request: Any) -> Any:
    if completion := _routing.kept_completion():
        return _kept_response(request, completion)
    try:
        with _call_for(request) as call:
            return _response(await call.send_async(), call.streams)
    except _messages_call.CallFailed as failure:
        return _error_response(failure)


@contextmanager
def _call_for(request: Any) -> Iterator[_messages_call.MessagesCall]:
    """The call that `request` stands for. If nothing answers it, this raises what httpx would."""
    rollout, served = _policy.required_rollout(), _SERVED.search(request.url.path)
    with _messages_call.refusals(rollout):
        if not served:
            raise Refusal(
                f"POST {request.url.path}",
                "the production model would answer unseen. Use `messages.create`. If the call is "
                "meant to stay out of training, put it inside `with rftkit.untrained():`.",
            )
        body = _messages_call.parse_body(request.content)
    timeout = request.extensions.get("timeout", {}).get("read")
    retry = request.headers.get("x-stainless-retry-count")
    try:
        yield _messages_call.MessagesCall(rollout, body, bool(served[1]), timeout, retry=retry)
    except openai.APIConnectionError as error:
        timed_out = isinstance(error, openai.APITimeoutError)
        kind = _http.ReadTimeout if timed_out else _http.ConnectError
        raise kind(str(error.__cause__ or error), request=request) from error


def _kept_response(request: Any, completion: Json) -> Any:
    return _response(_messages_reply.to_message(completion), json.loads(request.content)["stream"])


def _response(reply: Json, streams: bool) -> Any:
    if not streams:
        return _http_response(200, json.dumps(reply))
    events = _messages_reply.events(reply)
    text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return _http_response(200, text, {"content-type": "text/event-stream"})


def _error_response(failure: _messages_call.CallFailed) -> Any:
    other = "invalid_request_error" if failure.status < 500 else "api_error"
    error: Json = {"type": _ERROR_TYPES.get(failure.status, other), "message": failure.message}
    if failure.field == "thread":
        # On this, Anthropic's tool runner gives up threads and sends the whole history.
        error["details"] = {"error_code": "thread_unsupported_request"}
    text = json.dumps({"type": "error", "error": error})
    return _http_response(failure.status, text, failure.headers)


def _http_response(status: int, text: str, headers: dict[str, str] | None = None) -> Any:
    headers = {"content-type": "application/json", **(headers or {})}
    return _http.Response(status, headers=headers, stream=_http.ByteStream(text.encode()))
