"""Puts the runtime on a socket, and says what is wrong when it cannot."""

import contextlib
import logging
import os
import socket
import ssl
import traceback
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from rftkit.errors import UsageError
from rftkit.files import raise_open_file_limit
from rftkit.keepalive import kept_alive
from rftkit.runtime.wire_ids import scrub
from rftkit.sdk.endpoints import is_web_address

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class Listener:
    """A bound socket and its TLS context. Whoever bound the socket closes it."""

    socket: socket.socket
    tls: ssl.SSLContext | None

    @contextlib.asynccontextmanager
    async def serving(self, app: web.Application) -> AsyncIterator[None]:
        raise_open_file_limit()
        runner = web.AppRunner(
            app,
            # An agent that hangs up should stop costing the model server time.
            handler_cancellation=True,
            access_log=None,  # Paths hold secrets.
            logger=server_log(),
            shutdown_timeout=1,
        )
        await runner.setup()
        try:
            await web.SockSite(runner, self.socket, ssl_context=self.tls, backlog=4096).start()
            yield
        finally:
            await runner.cleanup()


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return kept_alive(socket.create_server((host, port), family=family))
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"Could not listen on {host}, port {port}: {error}. Choose another port or host."
        ) from None


def url_of(listener: socket.socket, host: str, tls: bool) -> str:
    if host in ("", "0.0.0.0", "::"):
        host = "::1" if host == "::" else "127.0.0.1"
    name = f"[{host}]" if ":" in host else host
    return f"{'https' if tls else 'http'}://{name}:{listener.getsockname()[1]}"


def checked_url(url: str, what: str) -> str:
    parts = urlsplit(url) if is_web_address(url) else None
    if not parts or parts.username or parts.password or parts.query or parts.fragment:
        raise UsageError(f"{what} must look like http(s)://host:port/path, with no login or query.")
    return url.rstrip("/")


def tls_context(cert: PathLike | None, key: PathLike | None) -> ssl.SSLContext | None:
    if cert is None:
        if key is not None:
            raise UsageError("A TLS key was given without a certificate. Give both.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without a password of ours, OpenSSL would wait for one at the terminal.
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise UsageError(
            f"Could not load the TLS certificate {cert} and its key {key or cert}: {error}. "
            "They must be matching PEM files, with no password."
        ) from None
    return context


def server_log() -> logging.Logger:
    """The log for aiohttp, whose errors quote the request lines that it could not parse."""
    log = logging.getLogger("rftkit.runtime.http")
    log.addFilter(_without_secrets)
    return log


def _without_secrets(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError):
        return False
    details = "".join(traceback.format_exception(error)) if error else ""
    record.msg = scrub(f"{record.getMessage()}\n{details}".strip())
    record.args = record.exc_info = None
    return True
