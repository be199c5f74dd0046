"""The dashboard's HTTP side: its files, its JSON, and who may read them."""

import asyncio
import ipaddress
import shlex
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError, validate_call

from rftkit.errors import RftError
from rftkit.records import Json
from rftkit.runtime.errors import ApiError
from rftkit.runtime.http.access import Access, is_local
from rftkit.runtime.http.listening import server_log
from rftkit.store import Store
from rftkit.ui import curves, gate, gate_tasks, groups, overview, rollout, search, validation
from rftkit.ui.closing import OpenPages
from rftkit.ui.local_users import is_another_users
from rftkit.ui.runs import NotFound, Run, find_runs, folder_of

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_PAGES: dict[str, Callable[..., Json]] = {
    "status": lambda run: {},  # Every answer has the run's heading.
    "overview": overview.overview,
    "curves": curves.curves_page,
    "steps": curves.steps_page,
    "step": groups.step_page,
    "group": groups.group_page,
    "rollouts": search.search_page,
    "cards": search.cards_page,
    "rollout": rollout.rollout_page,
    "turn": rollout.turn_page,
    "validation": validation.validation_page,
    "task": validation.task_page,
    "gate": gate.gate_page,
    "gate_task": gate_tasks.gate_task_page,
}
_HEADERS = {
    # With no Trusted Types policy allowed, the browser itself refuses to parse a string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


@dataclass
class Dashboard:
    """The web server. It answers to the host `names`, or with none to this machine alone."""

    folders: Sequence[Path]
    admin_token: str | None = None
    names: Collection[str] = ()
    _named: dict[str, Path] = field(default_factory=dict, init=False)

    @asynccontextmanager
    async def serving(
        self, listener: socket.socket, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        app, pages = web.Application(middlewares=[self._guard]), OpenPages()
        app.router.add_get("/closing", pages.attend)
        app.router.add_get("/api/{page}", self._api)
        app.router.add_get("/{file:.*}", _file)
        runner = web.AppRunner(app, access_log=None, logger=server_log(), shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, ssl_context=tls).start()
            yield
        finally:
            await pages.dismiss()
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._check_host(request)
            response = await handler(request)
        except ApiError as error:
            response = _json({"error": error.message}, error.status)
        except NotFound as error:
            response = _json({"error": str(error)}, 404)
        except ValidationError as error:
            fault = error.errors()[0]
            response = _json({"error": f"In the address, {fault['loc'][0]}: {fault['msg']}."}, 400)
        except RftError as error:
            response = _json({"error": str(error)}, 500)
        response.headers.update(_HEADERS)
        return response

    def _check_host(self, request: web.Request) -> None:
        """A web page can point a name of its own at this server, but not an IP address."""
        if is_local(request):
            return
        with suppress(ValueError):
            host = urlsplit(f"//{request.host}").hostname or ""
            if self.names and (host in self.names or ipaddress.ip_address(host)):
                return
        raise ApiError(
            "The dashboard does not answer to this host name or origin. Open it as localhost, or "
            "start `rftkit ui` with --allow-host NAME.",
            421,
        )

    async def _api(self, request: web.Request) -> web.Response:
        access = Access("", exposed=bool(self.names), open=False, admin_token=self.admin_token)
        access.require_admin(request)
        if not self.admin_token:
            await _check_user(request)
        return await asyncio.to_thread(self._answer, request.match_info["page"], {**request.query})

    def _answer(self, page: str, query: dict[str, str]) -> web.Response:
        reopen = shlex.join(["rftkit", "ui", *(str(each.absolute()) for each in self.folders)])
        return _json({**self._read(page, query), "reopen": reopen})

    def _read(self, page: str, query: dict[str, str]) -> Json:
        runs = find_runs(self.folders, self._named)
        self._named = runs
        if page == "runs":
            return {"runs": [_listed(name, folder) for name, folder in runs.items()]}
        name = query.pop("run", "")
        if page not in _PAGES:
            raise NotFound("There is no such page.")
        with Store.read(folder_of(name, runs)) as store:
            run = Run(name, store)
            return {**_checked(page)(run, **query), "run": run.heading()}


@cache
def _checked(page: str) -> Callable[..., Json]:
    """The page's function, with the address's strings turned into what its signature asks for."""
    return validate_call(config={"arbitrary_types_allowed": True})(_PAGES[page])


def _listed(name: str, folder: Path) -> Json:
    try:
        with Store.read(folder) as store:
            return curves.list_entry(Run(name, store))
    except RftError as error:
        return {"name": name, "status": "unreadable", "error": str(error)}


@cache
def _files() -> dict[str, Path]:
    found = (path for path in _STATIC.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_STATIC).as_posix(): path for path in found}


async def _check_user(request: web.Request) -> None:
    """A run's folder is private to its owner, and so are its pages."""
    theirs, ours = request.get_extra_info("peername"), request.get_extra_info("sockname")
    if theirs and ours and await asyncio.to_thread(is_another_users, theirs[1], ours[1]):
        raise ApiError(
            "Another user of this machine started this dashboard. To share it, they can set "
            "RFT_ADMIN_TOKEN and start it again.",
            401,
        )


async def _file(request: web.Request) -> web.Response:
    path = _files().get(request.match_info["file"] or "index.html")
    if path is None:
        raise NotFound("There is no such page.")
    return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8")


def _json(value: Json, status: int = 200) -> web.Response:
    try:
        body = msgspec.json.encode(value)
    except UnicodeEncodeError:
        body = msgspec.json.encode(_encodable(msgspec.to_builtins(value)))
    return web.Response(body=body, status=status, content_type="application/json")


def _encodable(value: Any) -> Any:
    """A task may hold half of a surrogate pair, which UTF-8 cannot."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return list(map(_encodable, value)) if isinstance(value, list | tuple) else value
