"""The process that `BackendProcess` starts: it creates the backend and answers calls to it."""

import asyncio
import gc
import logging
import os
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from rftkit.backends.embedded.cpu import compiler
from rftkit.backends.kinds import KINDS
from rftkit.backends.process import receive, send
from rftkit.backends.protocol import Backend
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.console import PrintableLog, printable
from rftkit.errors import RftError, RunError, UsageError


class _TerminalFormatter(PrintableLog):
    def format(self, record: logging.LogRecord) -> str:
        return "warning: " * (record.levelno == logging.WARNING) + super().format(record)


def _log_to_the_terminal() -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("rftkit")
    handler.setFormatter(_TerminalFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a library may give the root logger a handler


def _create(
    model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> Backend:
    if (settings.kind, settings.device or "cpu", sys.platform) == ("embedded", "cpu", "linux"):
        compiler.begin()  # The imports keep only one core busy.
    # Imports make millions of objects that live for ever, and collecting among them is slow.
    gc.disable()
    kind = KINDS[settings.kind]
    try:
        backend: Backend = import_module(kind.module).create(model, settings, learner, run_dir)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The {settings.kind} backend needs {error.name}. Run: {kind.install}"
        ) from None
    finally:
        gc.freeze()
        gc.enable()
    return backend


async def _exit_with_backend(backend: Backend, error_file: int) -> None:
    try:
        await backend.watch()
    except RunError as error:
        with suppress(OSError):
            os.write(error_file, str(error).encode(errors="replace"))
        os._exit(1)


async def _serve(link: socket.socket, error_file: int) -> None:
    reader, writer = await asyncio.open_connection(sock=link)
    backend = watching = None
    while True:
        message = await receive(reader)
        result: object = None
        try:
            if backend is None:
                backend = _create(*message)
            else:
                method, *arguments = message
                if method == "close" and watching:  # an end that was asked for is no failure
                    watching.cancel()
                result = await getattr(backend, method)(*arguments)
                if method == "start":
                    watching = asyncio.create_task(_exit_with_backend(backend, error_file))
        except RftError as error:
            result = error
        except Exception as error:  # may not survive pickling, and its traceback would not
            print(printable(traceback.format_exc()), end="", file=sys.stderr)
            result = RunError(f"The backend failed: {error!r}")
        await send(writer, result)


if __name__ == "__main__":
    _log_to_the_terminal()
    try:
        asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])))
    except (asyncio.IncompleteReadError, ConnectionError):
        os._exit(0)
