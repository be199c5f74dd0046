"""The server behind `rftkit serve`: the gateway's APIs under an API key, with nothing recorded."""

import hmac
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Annotated

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rftkit.records import Sampling
from rftkit.runtime import bodies
from rftkit.runtime.apis import APIS, Api, messages
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.errors import ApiError
from rftkit.runtime.gateway import NEUTRAL_SAMPLING
from rftkit.runtime.http import listening
from rftkit.runtime.http.access import keys_of
from rftkit.runtime.http.delivery import Delivery
from rftkit.runtime.http.routes import describe_model, health, list_models, no_route
from rftkit.runtime.model.completions import completion, with_asked_logprobs
from rftkit.runtime.model.model_server import ModelServer
from rftkit.runtime.model.token_count import COUNT_PATHS, count_tokens
from rftkit.runtime.model.upstream import Upstream
from rftkit.runtime.options import RequestOptions, warn_once
from rftkit.runtime.rollouts.conversations import RecentConversations

_NOT_SAMPLED_WITH = dict.fromkeys(
    NEUTRAL_SAMPLING,
    "the model was trained without it, and `rftkit serve` samples as training did.",
)


class _Overrides(msgspec.Struct):
    """The sampling values that a caller may set, which all three APIs spell alike."""

    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None


class Endpoint:
    """Serves `model`, of an embedded backend, under the public name `name`.

    `defaults` stand in for the sampling values that a call leaves out, and `options` are the run's.
    """

    def __init__(
        self,
        name: str,
        model: str,
        upstream: Upstream,
        api_key: str,
        defaults: Sampling,
        options: RequestOptions | None = None,
    ) -> None:
        self.name, self.model, self.upstream = name, model, upstream
        self.api_key, self.defaults = api_key, defaults
        options, self._warn = options or RequestOptions(), warn_once()
        self._options = replace(options, ignored={**options.ignored, **_NOT_SAMPLED_WITH})
        self._server = ModelServer(upstream, "native", True, options, self._warn)
        self._conversations = RecentConversations()

    @asynccontextmanager
    async def serving(self, listener: listening.Listener) -> AsyncIterator[None]:
        app = web.Application(client_max_size=bodies.MAX_BODY_BYTES, middlewares=[self._handle])
        app.router.add_get("/health", health)
        app.router.add_get("/v1/models", partial(list_models, self.name))
        app.router.add_get("/v1/models/{name:.+}", partial(describe_model, self.name))
        for path, api in APIS.items():
            app.router.add_post(f"/v1/{path}", partial(self._answer, api))
        for path in COUNT_PATHS:
            app.router.add_post(f"/v1/{path}", self._count_tokens)
        app.router.add_route("*", "/{anything:.*}", no_route)
        try:
            async with listener.serving(app):
                yield
        finally:
            await self.upstream.close()

    @web.middleware
    async def _handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if handler is not health:
                self._check_key(request)
            return await handler(request)
        except ApiError as error:
            return bodies.error_response(error)

    def _check_key(self, request: web.Request) -> None:
        presented = (key.encode(errors="replace") for key in keys_of(request))
        if not any(hmac.compare_digest(key, self.api_key.encode()) for key in presented):
            raise ApiError(
                "The API key is missing or wrong. Send the one that `rftkit serve` printed or was "
                "given in RFT_SERVE_API_KEY.",
                401,
                code="invalid_api_key",
            )

    async def _count_tokens(self, http: web.Request) -> web.Response:
        body = bodies.parse_object(await bodies.read_body(http))
        request = self._options.parse(messages, body, self._warn)
        count = await count_tokens(self._server, request, {"model": self.model})
        return bodies.json_response({"input_tokens": count})

    async def _answer(self, api: Api, http: web.Request) -> web.StreamResponse:
        body = bodies.parse_object(await bodies.read_body(http))
        request = self._options.parse(api, body, self._warn)
        self._conversations.continue_from(request)
        chosen = bodies.convert(body, _Overrides)
        delivery = Delivery(http, api, request)
        return await delivery.run(self._sample(request, chosen, delivery))

    async def _sample(self, request: ChatRequest, chosen: _Overrides, delivery: Delivery) -> None:
        started, defaults = time.time(), self.defaults
        temperature = defaults.temperature if chosen.temperature is None else chosen.temperature
        settings = {
            "model": self.model,
            "temperature": temperature,
            "top_p": chosen.top_p or defaults.top_p,
            "max_tokens": request.max_tokens or defaults.max_tokens,
            # Otherwise a server that is started again would draw the same replies again.
            "seed": secrets.randbits(63) if chosen.seed is None else chosen.seed,
        }
        sample, message = await self._server.answer(request, settings)
        response = completion(f"chatcmpl-{secrets.token_hex(12)}", sample, message, started)
        response["model"] = self.name
        self._conversations.add(request, response)
        await delivery.send(with_asked_logprobs(response, sample, request))
