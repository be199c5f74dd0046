"""The client of the model server that holds the policy, which answers as vLLM does."""

import re
from contextlib import suppress

import aiohttp
import msgspec

from rftkit.keys import checked_key, without_key
from rftkit.records import Json
from rftkit.runtime.errors import ContextOverflow, UpstreamFailure, UpstreamRejected
from rftkit.runtime.model.samples import Sample, parse_sample
from rftkit.sdk.outages import is_transient

_OVERFLOW = re.compile(r"maximum context length|maximum model length|context window", re.I)
_WINDOW = re.compile(r"maximum context length is (\d+)")
_BUDGET_PAST_WINDOW = re.compile(r"cannot be greater than max_model_len=(\d+)")
_PROMPT_SIZE = re.compile(r"(at least )?(\d+) (?:input tokens|in the messages)")


class Upstream:
    """Calls the server's routes, and raises `UpstreamFailure` for whatever goes wrong."""

    def __init__(self, base_url: str, api_key: str | None) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "rftkit"}
        headers["Accept-Encoding"] = "identity"
        self._api_key = checked_key(api_key or "", "The model server's API key")
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        self._session = aiohttp.ClientSession(
            # vLLM closes an idle connection after five seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            # A reply has no time limit: the caller cancels the request instead.
            timeout=aiohttp.ClientTimeout(sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=headers,
        )
        self._url = base_url
        self._models: list[str] | None = None

    async def sample(self, request: Json, key: str | None = None) -> Sample:
        """Sample, with a shorter budget if the server refuses one that runs past its window.

        The embedded server seeds the reply from `key`.
        """
        url = f"{self._url}/chat/completions"
        headers = {"X-Rftkit-Sample-Key": key} if key else None
        while True:
            data = msgspec.json.encode({**request, "logprobs": True, "return_token_ids": True})
            status, body = await self._send("POST", url, data, headers)
            if status == 200:
                return parse_sample(request, body)
            failure = self._failure(status, body)
            if isinstance(failure, ContextOverflow):
                failure.request = request
            if not (budget := _shorter_budget(failure, request["max_tokens"])):
                raise failure
            request = {**request, "max_tokens": budget}

    async def complete(self, request: Json) -> bytes:
        """The body of a reply that will not be trained on, and so needs no token ids."""
        url = f"{self._url}/chat/completions"
        status, body = await self._send("POST", url, msgspec.json.encode(request))
        if status != 200:
            raise self._failure(status, body)
        return body

    async def tokenize(self, request: Json) -> list[int] | None:
        """The ids of a chat request's prompt, if the server can tell without sampling."""
        url = f"{self._url.removesuffix('/v1')}/tokenize"
        status, body = await self._send("POST", url, msgspec.json.encode(request))
        try:
            return list(msgspec.json.decode(body)["tokens"]) if status == 200 else None
        except (ValueError, LookupError, TypeError):
            return None

    async def refused_prompt_size(self, overflow: ContextOverflow) -> int:
        """The tokens in a prompt that did not fit. Raises `overflow` if the server cannot tell."""
        # vLLM's error has only the count at which it gave up.
        if ids := await self.tokenize(overflow.request):
            return len(ids)
        if stated := _PROMPT_SIZE.search(overflow.detail):
            return int(stated[2])
        raise overflow

    async def models(self) -> list[str]:
        """The names that the server lists, if it lists any."""
        if self._models is None:
            status, body = await self._send("GET", f"{self._url}/models")
            if status not in (200, 404, 405, 501):
                raise self._failure(status, body)
            try:
                self._models = [str(each["id"]) for each in msgspec.json.decode(body)["data"]]
            except (ValueError, LookupError, TypeError):
                self._models = []
        return self._models

    async def first_model(self) -> str:
        return next(iter(await self.models()), "")

    async def close(self) -> None:
        await self._session.close()

    async def _send(
        self, method: str, url: str, data: bytes = b"", headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        async def exchange() -> tuple[int, bytes]:
            async with self._session.request(
                method, url, data=data, headers=headers, allow_redirects=False
            ) as response:
                return response.status, await response.read()

        try:
            # The server may have closed an idle connection just as we sent.
            with suppress(aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                return await exchange()
            return await exchange()
        except (aiohttp.ClientError, OSError) as error:
            reason = str(error) or "connecting timed out"
            raise UpstreamFailure(
                f"The model server did not answer: {reason}. Check that it is running.",
                502,
                retry=True,
            ) from None

    def _failure(self, status: int, body: bytes) -> UpstreamFailure:
        detail = without_key(_error_text(body), self._api_key)
        if status in (400, 413, 422) and _OVERFLOW.search(detail):
            return ContextOverflow(detail)
        if status in (400, 413, 422):
            return UpstreamRejected(
                f"The model server refused the agent's request ({status}): {detail}"
            )
        message = f"The model server answered {status}: {detail}"
        return UpstreamFailure(message, 429 if status == 429 else 502, retry=is_transient(status))


def _error_text(body: bytes) -> str:
    try:
        value = msgspec.json.decode(body)
        error = value.get("error", value)
        return str(error if isinstance(error, str) else error["message"])
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return body[:2000].decode(errors="replace")


def _shorter_budget(failure: UpstreamFailure, budget: int) -> int | None:
    """A budget worth trying after an overflow, or None if a shorter one would not help."""
    if whole := _BUDGET_PAST_WINDOW.search(str(failure)):  # refused before the prompt is counted
        return min(int(whole[1]), budget) // 2
    detail = failure.detail if isinstance(failure, ContextOverflow) else ""
    window, prompt = _WINDOW.search(detail), _PROMPT_SIZE.search(detail)
    if not (window and prompt):
        return None
    room = min(int(window[1]) - int(prompt[2]), budget - 1)
    if prompt[1]:
        # The server stopped counting once it knew, so the room left can only be found by trying.
        room = min(room, budget // 2)
    return room if room > 0 else None
