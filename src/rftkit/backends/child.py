"""The child's side of `rftkit.backends.process`."""

import asyncio
import gc
import os
import select
import socket
import sys
import threading
import traceback
from importlib import import_module
from pathlib import Path

from rftkit.backends.kinds import KINDS
from rftkit.backends.process import receive, send
from rftkit.backends.protocol import Backend
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.errors import RftError, RunError, UsageError


def _exit_with_parent(link: socket.socket) -> None:
    """An orphan must not go on writing checkpoints into a run that has been resumed."""
    hang_up = select.poll()
    hang_up.register(link, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def _create(
    model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> Backend:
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


async def _serve(link: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=link)
    backend = None
    while True:
        message = await receive(reader)
        result: object = None
        try:
            if backend is None:
                backend = _create(*message)
            else:
                result = await getattr(backend, message[0])(*message[1:])
        except RftError as error:
            result = error
        except Exception as error:  # may not survive pickling, and its traceback would not
            traceback.print_exc()
            result = RunError(f"The backend failed: {error!r}")
        await send(writer, result)


if __name__ == "__main__":
    _link = socket.socket(fileno=int(sys.argv[1]))
    threading.Thread(target=_exit_with_parent, args=[_link.dup()], daemon=True).start()
    try:
        asyncio.run(_serve(_link))
    except (asyncio.IncompleteReadError, ConnectionError):
        os._exit(0)
