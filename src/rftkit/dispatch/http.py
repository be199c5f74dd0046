"""Sends rollouts to agents that listen at one or more URLs."""

import asyncio
import errno
import json
import logging
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
from yarl import URL

from rftkit.dispatch.assignment import Assignment
from rftkit.dispatch.base import Dispatcher
from rftkit.dispatch.contracts import contract_for
from rftkit.dispatch.outcomes import DispatchFailed, Outcome
from rftkit.dispatch.reply_body import CHUNK_BYTES, ReplyBody
from rftkit.dispatch.settings import AgentSettings
from rftkit.errors import UsageError
from rftkit.keepalive import kept_alive
from rftkit.records import Cause, Json

CHECK_INTERVAL = 2.0
CHECK_TIMEOUT = 10.0
LONGEST_WAIT_FOR_A_WORKER = 30.0

_HEALTH_ROUTE_OF = {"rollout": "health", "invocations": "ping"}
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_CLOSED = (aiohttp.ServerDisconnectedError, aiohttp.ClientConnectionResetError)

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Worker:
    base: URL
    routes: list[str]
    problem: str | None = "not checked yet"
    active: int = 0

    @classmethod
    def at(cls, target: str) -> "_Worker":
        url = URL(target)
        url = url.with_path(url.path.rstrip("/"), keep_query=True)
        if url.name in _HEALTH_ROUTE_OF:
            return cls(url.parent.with_query(url.query), [url.name])
        return cls(url, list(_HEALTH_ROUTE_OF))

    def url(self, route: str) -> URL:
        return (self.base / route).with_query(self.base.query)

    def __str__(self) -> str:
        return str(self.base.with_user(None).with_query(None)).rstrip("/")


class _NotDelivered(Exception):
    """The worker never saw the rollout, so another may have it."""


class HttpDispatcher(Dispatcher):
    """Checks its workers' health, and sends each rollout to the least busy healthy one."""

    def __init__(self, settings: AgentSettings, root: Path) -> None:
        super().__init__(settings, root)
        self._workers = [_Worker.at(target) for target in dict.fromkeys(settings.targets)]
        self._contract = contract_for(settings)
        self._longest_wait = min(LONGEST_WAIT_FOR_A_WORKER, settings.host_timeout)
        self._recovered = asyncio.Event()

    async def _start(self, endpoint: str) -> None:
        await self._contract.start()
        self._session = await self._resources.enter_async_context(_session())
        await asyncio.gather(*map(self._check, self._workers))
        if all(worker.problem for worker in self._workers):
            raise UsageError(
                f"{self._none_healthy()} Start the agent, for example with `rftkit worker "
                "agent.py:handler --port 8080`, or correct agent.target."
            )
        for worker in self._workers:
            if worker.problem:
                _warn(worker)
            self._in_background(self._watch(worker))

    def _begin_shutdown(self) -> None:
        for watcher in self._background:
            watcher.cancel()

    async def _run(self, assignment: Assignment, cleanup: AsyncExitStack) -> Outcome:
        deadline = asyncio.get_running_loop().time() + self._longest_wait
        while True:
            worker = await self._choose(deadline)
            worker.active += 1
            cleanup.callback(_release, worker)
            try:
                return await self._contract.run(assignment, partial(self._post, worker))
            except _NotDelivered:
                await cleanup.aclose()

    async def _choose(self, deadline: float) -> _Worker:
        while not (healthy := [worker for worker in self._workers if not worker.problem]):
            self._recovered.clear()
            left = deadline - asyncio.get_running_loop().time()
            try:
                await asyncio.wait_for(self._recovered.wait(), left)
            except asyncio.TimeoutError:
                raise DispatchFailed(Cause.DISPATCH_ERROR, self._none_healthy()) from None
        chosen = min(healthy, key=lambda worker: worker.active)
        # To the back, so that equally busy workers take turns.
        self._workers.remove(chosen)
        self._workers.append(chosen)
        return chosen

    async def _post(self, worker: _Worker, payload: Json) -> Any:
        try:
            async with self._session.post(
                worker.url(worker.routes[0]),
                data=json.dumps(payload).encode(),
                allow_redirects=False,
            ) as response:
                body = ReplyBody(response.content_type)
                async for chunk in response.content.iter_chunked(CHUNK_BYTES):
                    body.feed(chunk)
        except _NOT_CONNECTED as error:
            self._set_health(worker, _reason(error))
            if payload.get("_agentcore_runtime", {}).get("operation") != "get":
                raise _NotDelivered from None
            raise DispatchFailed(Cause.DISPATCH_ERROR, f"Lost {worker}: {_reason(error)}") from None
        except aiohttp.ClientError as error:
            await self._check(worker)  # a worker that still answers has only lost a connection
            cause = Cause.WORKER_DIED if worker.problem else Cause.DISPATCH_ERROR
            raise DispatchFailed(cause, f"Lost {worker}: {_reason(error)}") from None
        return _reply(worker, response.status, body.value())

    async def _watch(self, worker: _Worker) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            await self._check(worker)

    async def _check(self, worker: _Worker) -> None:
        answers = []
        try:
            for route in list(worker.routes):
                async with self._session.get(
                    worker.url(_HEALTH_ROUTE_OF[route]),
                    timeout=aiohttp.ClientTimeout(total=CHECK_TIMEOUT),
                    allow_redirects=False,
                ) as response:
                    if response.status == 200:
                        worker.routes = [route]
                        self._set_health(worker, None)
                        return
                    answers.append(f"/{_HEALTH_ROUTE_OF[route]} answered {response.status}")
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            answers.append(_reason(error))
        self._set_health(worker, " and ".join(answers))

    def _set_health(self, worker: _Worker, problem: str | None) -> None:
        was_healthy, worker.problem = not worker.problem, problem
        if not problem:
            self._recovered.set()
        elif was_healthy:
            _warn(worker)

    def _none_healthy(self) -> str:
        problems = "; ".join(f"{worker}: {worker.problem}" for worker in self._workers)
        return f"No worker is healthy ({problems})."


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Uvicorn drops an idle connection after 5 s. Reusing one at that moment loses a rollout.
        connector=aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=3,
            socket_factory=lambda address: kept_alive(socket.socket(*address[:3])),
        ),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CHECK_TIMEOUT),
        headers={"Content-Type": "application/json"},
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def _reply(worker: _Worker, status: int, value: Any) -> Any:
    if status == 202:
        return {"status": "accepted"}
    if 200 <= status < 300:
        return value
    detail = (
        (value.get("error") or value.get("detail") or value) if isinstance(value, dict) else value
    )
    if status == 500:
        outage = isinstance(value, dict) and value.get("cause") == "environment"
        cause = Cause.ENVIRONMENT_ERROR if outage else Cause.AGENT_ERROR
        raise DispatchFailed(cause, str(detail or f"{worker} answered 500."))
    raise DispatchFailed(Cause.DISPATCH_ERROR, f"{worker} answered {status}: {detail}")


def _reason(error: Exception) -> str:
    if isinstance(error, asyncio.TimeoutError):
        return f"no answer within {CHECK_TIMEOUT:g} s"
    if isinstance(error, aiohttp.ClientResponseError):
        return error.message  # Its full text quotes the URL, which may hold a password.
    if isinstance(getattr(error, "os_error", None), ConnectionRefusedError):
        return "connection refused"
    # Which of these a worker's death gives is a matter of timing, and they are counted together.
    if isinstance(error, _CLOSED) or getattr(error, "errno", 0) in (errno.ECONNRESET, errno.EPIPE):
        return "it closed the connection"
    return str(error) or type(error).__name__


def _warn(worker: _Worker) -> None:
    logger.warning("%s gets no rollouts until it is healthy: %s", worker, worker.problem)


def _release(worker: _Worker) -> None:
    worker.active -= 1
