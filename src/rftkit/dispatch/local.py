"""Worker processes on this machine, in the agent's own Python environment if it has one."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import sys
from pathlib import Path

from rftkit.dispatch import host
from rftkit.dispatch.crashes import describe_exit
from rftkit.dispatch.host.results import HandlerResult
from rftkit.dispatch.host.threads import in_thread
from rftkit.dispatch.outcomes import DispatchFailed
from rftkit.dispatch.pool import PoolDispatcher
from rftkit.dispatch.settings import MAX_REPLY_BYTES, AgentSettings
from rftkit.errors import UsageError
from rftkit.processes import ChildProcess
from rftkit.records import Cause, Json
from rftkit.sdk.endpoints import MANAGED_BY

# Loads the `host` package by its path, since the agent's environment may have no rftkit.
_BOOT = """
import sys
if sys.version_info < (3, 10):
    sys.exit("The agent needs Python 3.10 or newer, and agent.python is " + sys.version.split()[0])
sys.path[:] = [entry for entry in sys.path if entry]
import importlib.util
path, descriptor, target, root, sends = sys.argv[1:]
sys.argv[:] = [target]
spec = importlib.util.spec_from_file_location("_rftkit_host", path)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("_rftkit_host.child").serve(descriptor, target, root, sends)
"""

_STDERR = 2


class LocalDispatcher(PoolDispatcher):
    def __init__(self, settings: AgentSettings, root: Path) -> None:
        super().__init__(settings, root)
        self._python = _find_python(settings.python, root)

    def _spawn(self, endpoint: str) -> "LocalProcess":
        return LocalProcess(self._python, self._settings, self._root, endpoint)


def _find_python(setting: str | None, root: Path) -> str:
    """The interpreter that `agent.python` names: a file, an environment's folder or a command."""
    if os.name != "posix":
        raise UsageError(
            "agent.python and agent.processes need Linux or macOS. Run `rftkit worker` yourself "
            "and set agent.target to its URL."
        )
    if setting is None:
        return sys.executable
    # Links are left unresolved: a virtual environment's interpreter is one.
    path = (root / Path(setting).expanduser()).absolute()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    found = found or ("/" not in setting and shutil.which(setting)) or None
    if found is None:
        raise UsageError(
            f"agent.python is {setting!r}, but there is no interpreter at {path}. Name the agent's "
            'virtual environment or its interpreter, for example ".venv/bin/python".'
        )
    return str(found)


class LocalProcess:
    """The trainer's end of one worker process. `host/child.py` is the other."""

    def __init__(self, python: str, settings: AgentSettings, root: Path, endpoint: str) -> None:
        self._python = python
        sends = "whole" if settings.grader else "outcome"
        self._arguments = [settings.targets[0], str(root.absolute()), sends]
        self._endpoint = endpoint
        self._worker: ChildProcess | None = None
        self._channel, self._far_end = socket.socketpair()
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self._replies: dict[str, asyncio.Future[HandlerResult | None]] = {}
        self._endings: dict[str, asyncio.Event] = {}
        self.alive = True

    async def start(self) -> None:
        with self._far_end:
            reader, self._writer = await asyncio.open_connection(
                sock=self._channel, limit=MAX_REPLY_BYTES
            )
            try:
                self._worker = self._launch(self._far_end.fileno())
            except OSError as error:
                raise UsageError(f"Could not start {self._python}: {error.strerror}.") from None
        self._exited = self._worker.exited()
        # A fork of the worker could hold the socket open after the worker itself has died.
        self._exited.add_done_callback(lambda _: self._hang_up())
        greeting = await reader.readline()
        if not greeting:
            raise UsageError(
                f"{self._python} {await self._exit_reason()} before it had loaded the agent. Its "
                "own message, if any, is above. Check agent.python."
            )
        if problem := json.loads(greeting):
            raise UsageError(problem)
        self._listener = asyncio.create_task(self._listen(reader))

    async def call(self, key: str, payload: Json) -> HandlerResult:
        if self.alive:
            self._send(f"{key} {json.dumps(payload)}")
            self._endings[key] = asyncio.Event()
            self._replies[key] = asyncio.get_running_loop().create_future()
            if reply := await self._replies[key]:
                return reply
        raise DispatchFailed(Cause.WORKER_DIED, f"The agent's process {await self._exit_reason()}.")

    async def stop(self, key: str) -> None:
        if ending := self._endings.get(key):
            self._send(key)
            await ending.wait()

    async def kill(self) -> None:
        self.alive = False
        if self._worker:
            await in_thread(self._worker.stop)
        self._hang_up()
        if self._listener:
            await self._listener
        if self._writer:
            self._writer.transport.abort()
        else:
            self._channel.close()
            self._far_end.close()

    def _launch(self, descriptor: int) -> ChildProcess:
        path = os.pathsep.join([str(Path(self._python).parent), *os.get_exec_path()])
        return ChildProcess(
            [self._python, "-u", "-c", _BOOT, host.__file__, str(descriptor), *self._arguments],
            env={**os.environ, "PATH": path, MANAGED_BY: self._endpoint},
            stdout=_STDERR,  # The trainer's standard output is for results.
            pass_fds=[descriptor],
        )

    def _send(self, line: str) -> None:
        if self.alive and self._writer:
            self._writer.write(f"{line}\n".encode())

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError, ValueError, KeyError):  # A line cut short.
            async for line in reader:
                key, _, text = line.decode().rstrip().partition(" ")
                if text:
                    self._deliver(key, HandlerResult.decode(text))
                else:
                    self._endings.pop(key).set()
        self.alive = False
        for key in list(self._replies):
            self._deliver(key, None)
        while self._endings:
            self._endings.popitem()[1].set()

    def _deliver(self, key: str, reply: HandlerResult | None) -> None:
        if not (future := self._replies.pop(key)).done():
            future.set_result(reply)

    async def _exit_reason(self) -> str:
        await asyncio.wait([self._exited], timeout=5)
        status = self._worker.returncode if self._worker else None
        return "stopped answering" if status is None else describe_exit(status)
