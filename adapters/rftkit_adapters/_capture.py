"""Notes production calls for capture, as they pass through a client that speaks HTTP."""

import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from rftkit import current_rollout
from rftkit_adapters import _sending, _streams
from rftkit_adapters._request_reader import Json

# Anthropic's clients for Bedrock and Vertex move the model's name into the path.
_ROUTE = re.compile(
    r"(?P<chat>/chat/completions)$|(?P<responses>/responses)$|^/v1/messages$"
    r"|/models?/(?!count-tokens)(?P<model>.+?)(/invoke|:rawPredict"
    r"|(?P<stream>/invoke-with-response-stream|:streamRawPredict))$"
)
_STREAM = "rftkit_stream"


class CapturesReplies:
    """A mixin for OpenAI's and Anthropic's clients, sync or async, which are built alike."""

    def _should_retry(self, response: Any) -> Any:
        """In a rollout `_provider` waits out a rate limit, since it stops the rollout's clock."""
        if response.status_code == 429 and current_rollout() and _sending.current():
            return False
        return super()._should_retry(response)  # type: ignore[misc]

    def _process_response(self, *, options: Any, response: Any, **kwargs: Any) -> Any:
        """Every reply that succeeded comes here, before its stream is read."""
        sending = _sending.current()
        route = sending and options.method.lower() == "post" and _route(options.url)
        if sending and route and isinstance(options.json_data, dict):
            body = options.json_data | dict(options.extra_json or {})
            if route["model"]:
                body["model"] = unquote(route["model"])
            api = _api(route)
            if route["stream"] or body.get("stream") is True:
                response.extensions[_STREAM] = sending.note_stream(api, body, _streams.JOINERS[api])
            else:
                _note_body(sending, api, body, response)
        return super()._process_response(  # type: ignore[misc]
            options=options, response=response, **kwargs
        )

    def _process_response_data(self, *, data: object, cast_to: Any, response: Any) -> Any:
        if (stream := response.extensions.get(_STREAM)) and isinstance(data, dict):
            stream.keep(data)
        return super()._process_response_data(  # type: ignore[misc]
            data=data, cast_to=cast_to, response=response
        )


def note_httpx(request: Any, response: Any) -> None:
    """Captures an exchange of a bare httpx client, if it is a model call that succeeded."""
    sending = _sending.current()
    route = sending and _route(request.url.path)
    if sending and route and response.is_success:
        _note_body(sending, _api(route), lambda: json.loads(request.content), response)


def _note_body(
    sending: _sending.Sending, api: _sending.Api, request: _sending.Request, response: Any
) -> None:
    """Notes a response of httpx's, whose body may be left for the agent to read."""

    def join(chunks: list[bytes]) -> Json | None:
        text = b"".join(chunks).decode(errors="replace")
        if text.lstrip().startswith("{"):
            return whole_json(chunks)
        return _streams.JOINERS[api](_streams.sse_data(text.rpartition("\n")[0]))

    stream = sending.note_stream(api, request, join)
    if response.is_closed:
        stream.keep(response.content)
        stream.end()
    else:
        _tee_httpx(response, stream.keep)


def whole_json(chunks: list[bytes]) -> Json | None:
    try:
        return json.loads(b"".join(chunks))  # type: ignore[no-any-return]
    except ValueError:  # The agent has not read it all.
        return None


def _tee_httpx(response: Any, keep: Callable[[bytes], None]) -> None:
    """Every way of reading a response goes through one of these two methods."""
    iter_bytes, aiter_bytes = response.iter_bytes, response.aiter_bytes

    def teed(*args: Any, **kwargs: Any) -> Any:
        del response.iter_bytes  # A response that has been read gives its content again.
        for chunk in iter_bytes(*args, **kwargs):
            keep(chunk)
            yield chunk

    async def teed_async(*args: Any, **kwargs: Any) -> Any:
        del response.aiter_bytes
        async for chunk in aiter_bytes(*args, **kwargs):
            keep(chunk)
            yield chunk

    response.iter_bytes, response.aiter_bytes = teed, teed_async


def tee(owner: Any, method: str, keep: Callable[[Any], None]) -> None:
    """Hands `keep` whatever this method of this one object returns."""
    original = getattr(owner, method)

    def teed(*args: Any, **kwargs: Any) -> Any:
        if result := original(*args, **kwargs):
            keep(result)
        return result

    setattr(owner, method, teed)


def _route(url: str) -> re.Match[str] | None:
    return _ROUTE.search(url.partition("?")[0])


def _api(route: re.Match[str]) -> _sending.Api:
    return "chat" if route["chat"] else "responses" if route["responses"] else "messages"
