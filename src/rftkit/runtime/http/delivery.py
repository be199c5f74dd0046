"""Writes replies to agents, whole or as server-sent events."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from aiohttp import web

from rftkit.errors import RunError
from rftkit.records import Json
from rftkit.runtime.apis import Api
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.bodies import json_response
from rftkit.runtime.errors import ApiError, as_api_error

HEARTBEAT_SECONDS = 1.0
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Delivery:
    """Sends the reply to one model call, in the API that the agent spoke.

    A turn is stored before any of it is sent, so a stream is silent while the model writes.
    Comments keep it from timing out. They start late, so that a quick error keeps its status.
    """

    def __init__(self, http: web.Request, api: Api, request: ChatRequest) -> None:
        self._http, self._api, self._request = http, api, request
        self._response: web.StreamResponse | None = None
        self._heartbeat = asyncio.create_task(self._beat()) if request.stream else None

    async def run(
        self, call: Awaitable[None], on_error: Callable[[ApiError], None] = lambda error: None
    ) -> web.StreamResponse:
        """Await `call`, which ends in `send`. An error in mid-stream goes out as an event."""
        try:
            await call
        except (ApiError, RunError) as raised:
            if self._response is None:
                raise
            on_error(error := as_api_error(raised))
            with contextlib.suppress(ConnectionError):
                await self._end_stream(self._api.error_event(error))
        except ConnectionError:
            pass  # There is nobody left to tell.
        finally:
            self._stop_heartbeat()
        return web.Response() if self._response is None else self._response

    async def send(self, completion: Json) -> None:
        """Raises `ConnectionError` if the agent has gone."""
        if self._request.stream:
            await self._end_stream(b"".join(self._api.events(self._request, completion)))
            return
        self._response = json_response(self._api.reply(self._request, completion))
        await self._response.prepare(self._http)
        await self._response.write_eof()

    def _stop_heartbeat(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()

    async def _beat(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                await (await self._stream()).write(b": sampling\n\n")

    async def _end_stream(self, events: bytes) -> None:
        self._stop_heartbeat()
        await (await self._stream()).write_eof(events)

    async def _stream(self) -> web.StreamResponse:
        if self._response is None:
            self._response = web.StreamResponse(headers=_STREAM_HEADERS)
            await self._response.prepare(self._http)
        return self._response
