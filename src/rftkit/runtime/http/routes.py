"""The runtime's HTTP routes."""

import asyncio
import hashlib
import logging
import re
from dataclasses import dataclass
from functools import partial
from urllib.parse import unquote

from aiohttp import web
from aiohttp.typedefs import Handler

from rftkit.errors import RunError
from rftkit.records import Json, Policy
from rftkit.runtime import wire_ids
from rftkit.runtime.apis import APIS, Api, chat, messages
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.bodies import (
    MAX_BODY_BYTES,
    convert,
    error_response,
    json_response,
    parse_object,
    read_body,
)
from rftkit.runtime.errors import ApiError, RolloutClosed, as_api_error
from rftkit.runtime.gateway import Gateway
from rftkit.runtime.http.access import JOB_HEADER, Access, is_local
from rftkit.runtime.http.delivery import Delivery
from rftkit.runtime.metrics import CONTENT_TYPE, Metrics
from rftkit.runtime.model.token_count import COUNT_PATHS
from rftkit.runtime.rollouts.live_rollout import LiveRollout
from rftkit.runtime.rollouts.production_calls import ProductionReport
from rftkit.runtime.rollouts.registry import Rollouts, Standalone
from rftkit.runtime.rollouts.reports import CompleteRollout, Report, UpdateReward, parse_report
from rftkit.sdk import production_calls
from rftkit.sdk.routing.route import SMALL_MODEL_PATH
from rftkit.store import Store
from rftkit.store.json_lines import rollout_line

_log = logging.getLogger(__name__)
_AWS_ATTEMPT = re.compile(r"attempt=([0-9]{1,4})")
_COUNT = re.compile(r"[0-9]{1,4}")


@dataclass(frozen=True, slots=True)
class Routes:
    """Reads each request, checks who sent it, and hands it to the gateway or to its rollout."""

    store: Store
    rollouts: Rollouts
    gateway: Gateway
    metrics: Metrics
    access: Access
    standalone: Standalone | None

    def app(self) -> web.Application:
        table: list[tuple[str, str, Handler]] = [
            ("POST", "/sample", partial(self._sample, chat, False)),
            ("POST", "/sample-with-response-stream", partial(self._sample, chat, True)),
            ("POST", "/complete-rollout", partial(self._report, CompleteRollout)),
            ("POST", "/update-reward", partial(self._report, UpdateReward)),
            ("POST", production_calls.PATH, self._production_calls),
            ("POST", f"{SMALL_MODEL_PATH}/chat/completions", self._routed_call),
            ("GET", "/health", health),
            ("GET", "/metrics", self._metrics),
            ("GET", "/rollouts/{id}", self._read_rollout),
            ("POST", "/rollouts", self._open_rollout),
        ]
        for base in ("/v1", "/rollout/{wire_id}/v1"):
            for path, api in APIS.items():
                table.append(("POST", f"{base}/{path}", partial(self._sample, api, False)))
            table += [("POST", f"{base}/{path}", self._count_tokens) for path in COUNT_PATHS]
            for models in (f"{base}/models", f"{base}/v1/models"):
                # The rollout's policy serves any name, and this is the one that AWS's agents use.
                table.append(("GET", models, partial(list_models, "default")))
                table.append(("GET", models + "/{name:.+}", _describe_any_model))
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        for method, path, handler in [*table, ("*", "/{anything:.*}", no_route)]:
            app.router.add_route(method, path, partial(self._handle, handler))
        return app

    async def _handle(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except (ApiError, RunError) as raised:
            self._count(error := as_api_error(raised))
            return error_response(error)

    def _count(self, error: ApiError) -> None:
        self.metrics.count_error(error.status, isinstance(error, RolloutClosed))
        if error.status >= 500 and self.standalone:
            _log.warning(error.message)

    async def _admit(self, api: Api, http: web.Request) -> tuple[LiveRollout, bytes, ChatRequest]:
        """A model call's rollout, its body, and what it asks."""
        wire_id = self.access.wire_id(http)
        self.access.check_job(http.headers.get(JOB_HEADER))
        body = wire_ids.scrub_body(await read_body(http))
        live = await self.rollouts.find(wire_id, self.access.open and is_local(http))
        live.admit()
        asked_for = unquote(http.headers.get("X-Rftkit-Asked-For", ""))
        return live, body, self.gateway.parse(live, api, body, asked_for)

    async def _count_tokens(self, http: web.Request) -> web.Response:
        live, _, request = await self._admit(messages, http)
        return json_response({"input_tokens": await self.gateway.count_tokens(live, request)})

    async def _sample(self, api: Api, stream: bool, http: web.Request) -> web.StreamResponse:
        live, body, request = await self._admit(api, http)
        request.stream |= stream
        delivery = Delivery(http, api, request)
        digest = hashlib.sha256(body).digest()[:8]
        call = self.gateway.call(live, request, digest, _retries(http), delivery.send)
        return await delivery.run(call, self._count)

    async def _report(self, kind: type[Report], request: web.Request) -> web.Response:
        report = parse_report(await read_body(request), kind)
        self.access.check_job(request.headers.get(JOB_HEADER) or report.job_arn)
        await self.rollouts.report(report, self.access.open and is_local(request))
        return json_response({})

    async def _production_calls(self, request: web.Request) -> web.Response:
        body = wire_ids.scrub_body(await read_body(request))
        said = convert(parse_object(body), ProductionReport)
        self.access.check_job(request.headers.get(JOB_HEADER) or said.job_arn)
        live = await self.rollouts.find(self.access.wire_id(request), may_open=False)
        # An agent that hangs up must not leave half of its calls stored.
        await asyncio.shield(self.gateway.record_production_calls(live, said))
        return json_response({})

    async def _routed_call(self, request: web.Request) -> web.Response:
        body = wire_ids.scrub_body(await read_body(request))
        live = await self.rollouts.find(self.access.wire_id(request), may_open=False)
        live.admit()
        reply = await self.gateway.answer_routed(live, body)
        return web.Response(body=reply, content_type="application/json")

    async def _metrics(self, request: web.Request) -> web.Response:
        self.access.require_admin(request)
        return web.Response(body=self.metrics.text(), headers={"Content-Type": CONTENT_TYPE})

    async def _read_rollout(self, request: web.Request) -> web.Response:
        self.access.require_admin(request)
        rollout_id = request.match_info["id"]
        try:
            if wire_ids.is_plain(rollout_id):
                # A command's model can reach this route, and the task holds the answer.
                is_open = self.store.queries().is_open(rollout_id)
                trajectory = self.store.trajectory(rollout_id)
                line = rollout_line(self.store, trajectory, with_task=not is_open)
                return web.Response(body=line, content_type="application/json")
        except KeyError:
            pass
        raise ApiError(f"There is no rollout {rollout_id} in this run.", 404)

    async def _open_rollout(self, request: web.Request) -> web.Response:
        self.access.require_admin(request)
        if self.standalone is None:
            raise ApiError("Only the trainer opens rollouts in this run.", 403)
        policy = Policy(self.standalone.model, 0)
        live = await self.rollouts.open(None, policy, self.standalone.sampling)
        ids = {"id": live.id, "wire_id": live.wire_id, "job_arn": self.access.job_arn}
        return json_response(ids)


async def list_models(name: str, request: web.Request) -> web.Response:
    return json_response({"object": "list", "data": [_model_entry(name)], "has_more": False})


async def describe_model(name: str, request: web.Request) -> web.Response:
    return json_response(_model_entry(name))


async def _describe_any_model(request: web.Request) -> web.Response:
    return await describe_model(request.match_info["name"], request)


def _model_entry(name: str) -> Json:
    model = {"id": name, "object": "model", "created": 0, "owned_by": "rftkit"}
    for_anthropic = {
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "created_at": "1970-01-01T00:00:00Z",
    }
    return model | for_anthropic


async def health(request: web.Request) -> web.Response:
    return json_response({"status": "ok"})


async def no_route(request: web.Request) -> web.Response:
    raise ApiError(
        f"There is no {request.method} {request.path}. Model calls are POSTs to "
        "/v1/chat/completions, /v1/responses or /v1/messages.",
        404,
    )


def _retries(request: web.Request) -> int:
    """How often the client says that it has sent this request before."""
    if count := _COUNT.fullmatch(request.headers.get("X-Stainless-Retry-Count", "")):
        return int(count[0])
    attempt = _AWS_ATTEMPT.search(request.headers.get("Amz-Sdk-Request", ""))
    return max(int(attempt[1]) - 1, 0) if attempt else 0
