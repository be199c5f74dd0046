"""A chat route in vLLM's shape, on loopback and under a key."""

import hmac
import secrets
from abc import ABC, abstractmethod

import orjson
from aiohttp import web
from pydantic import ValidationError

from rftkit.backends.serving.sampler import SamplingFailed
from rftkit.chat.formats import BadRequest
from rftkit.records import Json

_MAX_BODY_BYTES = 64 << 20
_ERROR_TYPES = {400: "BadRequestError", 401: "AuthenticationError", 404: "NotFoundError"}


class ChatRoute(ABC):
    def __init__(self) -> None:
        self.api_key = secrets.token_urlsafe(24)
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_post("/v1/chat/completions", self._handle)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )

    async def start(self) -> str:
        """Begin to listen. Returns the base URL."""
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def close(self) -> None:
        await self._runner.cleanup()

    @abstractmethod
    async def answer(self, body: Json, key: str | None) -> Json:
        """The completion for a request. `key` names its stream of random numbers."""

    async def _handle(self, http: web.Request) -> web.Response:
        presented = http.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(presented, f"Bearer {self.api_key}".encode()):
            return _error(401, "The API key is wrong.")
        try:
            body = orjson.loads(await http.read())
            return _json(200, await self.answer(body, http.headers.get("X-Rftkit-Sample-Key")))
        except (BadRequest, ValidationError, orjson.JSONDecodeError) as error:
            return _error(400, str(error))
        except SamplingFailed as error:
            return _error(error.status, str(error))


def _json(status: int, body: Json) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(body), content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    kind = _ERROR_TYPES.get(status, "InternalServerError")
    error = {"message": message, "type": kind, "code": status, "param": None}
    return _json(status, {"error": error})
