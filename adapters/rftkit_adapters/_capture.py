"""Notes production calls for capture, as they pass through a client that speaks HTTP."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal
from urllib.parse import unquote

from rftkit import capture_for_model_call
from rftkit_adapters import _streams
from rftkit_adapters._request_reader import Json

# Anthropic's clients for Bedrock and Vertex move the model's name into the path.
_ROUTE = re.compile(
    r"(?P<chat>/chat/completions)$|(?P<responses>/responses)$|^/v1/messages$"
    r"|/models?/(?!count-tokens)(?P<model>.+?)(/invoke|:rawPredict"
    r"|(?P<stream>/invoke-with-response-stream|:streamRawPredict))$"
)
_EVENTS = "rftkit_events"


class CapturesReplies:
    """A mixin for OpenAI's and Anthropic's clients, sync or async, which are built alike."""

    def _process_response(self, *, options: Any, response: Any, **kwargs: Any) -> Any:
        """Every reply that succeeded comes here, before its stream is read."""
        capture = capture_for_model_call()
        route = capture and options.method.lower() == "post" and _route(options.url)
        if capture and route and isinstance(options.json_data, dict):
            body = options.json_data | dict(options.extra_json or {})
            if route["model"]:
                body["model"] = unquote(route["model"])
            api = _api(route)
            if route["stream"] or body.get("stream") is True:
                events: list[Json] = []
                response.extensions[_EVENTS] = events
                capture.add(api, body, lambda: _streams.JOINERS[api](list(events)))
            else:
                capture.add(api, body, lambda: _json_of(response))
        return super()._process_response(  # type: ignore[misc]
            options=options, response=response, **kwargs
        )

    def _process_response_data(self, *, data: object, cast_to: Any, response: Any) -> Any:
        if (events := response.extensions.get(_EVENTS)) is not None and isinstance(data, dict):
            events.append(data)
        return super()._process_response_data(  # type: ignore[misc]
            data=data, cast_to=cast_to, response=response
        )


def note_httpx(request: Any, response: Any) -> None:
    """Captures an exchange of a bare httpx client, if it is a model call that succeeded."""
    capture = capture_for_model_call()
    route = capture and request.method == "POST" and _route(request.url.path)
    if not (capture and route and response.is_success):
        return
    api, chunks = _api(route), [response.content] if response.is_closed else []
    if not response.is_closed:
        _tee_httpx(response, chunks.append)

    def reply() -> Json | None:
        text = b"".join(list(chunks)).decode(errors="replace")
        if text.lstrip().startswith("{"):
            return json.loads(text) if response.is_closed else None
        return _streams.JOINERS[api](_streams.sse_data(text.rpartition("\n")[0]))

    capture.add(api, lambda: json.loads(request.content), reply)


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


def results_of(owner: Any, method: str) -> list[Any]:
    """A list that gains whatever this method of this one object returns."""
    original, results = getattr(owner, method), []

    def teed(*args: Any, **kwargs: Any) -> Any:
        results.append(result := original(*args, **kwargs))
        return result

    setattr(owner, method, teed)
    return results


def _route(url: str) -> re.Match[str] | None:
    return _ROUTE.search(url.partition("?")[0])


def _api(route: re.Match[str]) -> Literal["chat", "responses", "messages"]:
    return "chat" if route["chat"] else "responses" if route["responses"] else "messages"


def _json_of(response: Any) -> Json | None:
    # `with_streaming_response` leaves the body for the agent to read.
    return json.loads(response.content) if hasattr(response, "_content") else None
