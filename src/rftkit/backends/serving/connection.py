"""The connection from a backend to the model server behind it."""

from contextlib import suppress
from typing import Any

import aiohttp
import orjson

from rftkit.backends.serving.sampler import SamplingFailed
from rftkit.keys import without_key
from rftkit.records import Json


class Connection:
    """Raises `SamplingFailed` for whatever goes wrong, with the server's status if it gave one."""

    def __init__(self, url: str, api_key: str) -> None:
        self.url, self.api_key = url, api_key
        self._session: aiohttp.ClientSession | None = None

    async def call(self, route: str, body: Json | None = None) -> Any:
        """POST the body, or GET if there is none. Returns the reply's JSON, or else its text."""
        try:
            # The server may have closed an idle connection just as we sent.
            with suppress(aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                return await self._exchange(route, body)
            return await self._exchange(route, body)
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(error) or "connecting timed out"
            raise SamplingFailed(
                502, f"The server at {self.url} did not answer: {reason}. Check that it is running."
            ) from None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _exchange(self, route: str, body: Json | None) -> Any:
        self._session = self._session or self._new_session()
        async with self._session.request(
            "GET" if body is None else "POST",
            f"{self.url}/{route}",
            data=None if body is None else orjson.dumps(body),
            allow_redirects=False,
        ) as response:
            content = await response.read()
        try:
            reply = orjson.loads(content)
        except orjson.JSONDecodeError:
            reply = content.decode(errors="replace")
        if response.status == 200:
            return reply
        with suppress(LookupError, TypeError):
            reply = reply["error"]["message"]
        status = response.status if response.status >= 400 else 502
        raise SamplingFailed(status, without_key(str(reply), self.api_key)[:1000])

    def _new_session(self) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        return aiohttp.ClientSession(
            # vLLM closes an idle connection after five seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            # A reply has no time limit: the caller cancels the request instead.
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            headers=headers,
        )
