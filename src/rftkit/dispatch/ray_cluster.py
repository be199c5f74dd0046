"""Worker processes on a Ray cluster."""

import asyncio
import logging
import socket
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError

from rftkit.dispatch.host.actor import Actor
from rftkit.dispatch.host.results import HandlerResult
from rftkit.dispatch.host.threads import in_thread
from rftkit.dispatch.outcomes import DispatchFailed
from rftkit.dispatch.pool import PoolDispatcher
from rftkit.dispatch.settings import MAX_CONCURRENCY, AgentSettings
from rftkit.errors import UsageError
from rftkit.records import Cause, Json

_NOT_SHIPPED = ["/runs/", ".venv/", "venv/", ".git/", "__pycache__/", "*.safetensors", "*.pt"]

# Above zero, so that a head node that offers no CPU gets no agent. Far below one, so that a
# replacement never waits for the process that it replaces.
_CPUS = 0.01


class RayDispatcher(PoolDispatcher):
    """A pool of Ray actors. This driver owns them, so none outlives the trainer."""

    def __init__(self, settings: AgentSettings, root: Path) -> None:
        super().__init__(settings, root)
        self._folder, self._target = _what_to_ship(settings.targets[0], root.resolve())

    def _spawn(self, endpoint: str) -> "RayProcess":
        return RayProcess(self._target, endpoint, bool(self._settings.grader))

    async def _start(self, endpoint: str) -> None:
        if ray.is_initialized():
            raise UsageError(
                "This process is already connected to Ray, and code can be shipped only when "
                "connecting. Call ray.shutdown() before training."
            )
        address = self._settings.ray_address
        self._resources.push_async_callback(in_thread, ray.shutdown)
        try:
            nodes = await asyncio.wait_for(in_thread(self._connect), self._settings.start_timeout)
        except Exception as error:
            if not ray.is_initialized():
                self._resources.pop_all()  # There is no connection to shut down.
            raise UsageError(
                f"Could not start a job on Ray at {address}: {str(error) or 'no answer'}. Check "
                "agent.ray_address, and that its Python and Ray versions match this machine's."
            ) from None
        self._size = self._settings.processes or max(nodes, 1)
        await super()._start(endpoint)

    def _connect(self) -> int:
        """Join the cluster and count the nodes that can run an agent."""
        _check_listening(self._settings.ray_address or "")
        extra = self._settings.ray_runtime_env or {}
        ray.init(
            address=self._settings.ray_address,
            runtime_env={
                **extra,
                "working_dir": str(self._folder),
                "py_modules": [*_our_packages(), *extra.get("py_modules", [])],
                "excludes": [*_NOT_SHIPPED, *extra.get("excludes", [])],
            },
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,  # It would write to standard output, which is for results.
        )
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return sum(1 for node in nodes if node["Alive"] and node["Resources"].get("CPU"))


class RayProcess:
    """The trainer's end of one actor. `host/actor.py` is the other."""

    def __init__(self, target: str, endpoint: str, whole_results: bool) -> None:
        self._target = target
        self._actor: Any = _RemoteActor.remote(endpoint, whole_results)
        self.alive = True

    async def start(self) -> None:
        try:
            problem = await self._actor.load.remote(self._target)
        except RayError as error:
            problem = (
                f"Ray could not start the agent's process: {_last_line(error)} Every node needs "
                "rftkit's and the agent's dependencies; agent.ray_runtime_env can install them."
            )
        if problem:
            raise UsageError(problem)

    async def call(self, key: str, payload: Json) -> HandlerResult:
        try:
            return HandlerResult.decode(await self._actor.call.remote(key, payload))
        except RayError as error:
            self.alive = False
            message = f"The agent's process on Ray died: {_last_line(error)}"
            raise DispatchFailed(Cause.WORKER_DIED, message) from None

    async def stop(self, key: str) -> None:
        try:
            await self._actor.stop.remote(key)
        except RayError:
            self.alive = False

    async def kill(self) -> None:
        self.alive = False
        await in_thread(ray.kill, self._actor)


_RemoteActor: Any = ray.remote(  # type: ignore[call-overload]
    num_cpus=_CPUS, scheduling_strategy="SPREAD", max_concurrency=2 * MAX_CONCURRENCY
)(Actor)


def _what_to_ship(target: str, root: Path) -> tuple[Path, str]:
    """The folder that becomes each process's working directory, and the target within it."""
    source, _, name = target.rpartition(":")
    if not source.endswith(".py"):
        return root, target
    path = (root / Path(source).expanduser()).resolve()
    if not path.is_file():
        raise UsageError(f"The agent's file {path} does not exist.")
    folder = root if path.is_relative_to(root) else path.parent
    return folder, f"{path.relative_to(folder).as_posix()}:{name}"


def _check_listening(address: str) -> None:
    """Fail at once if nothing listens at `address`, where Ray would keep trying for minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.port:
        socket.create_connection((url.hostname, url.port), timeout=10).close()


def _our_packages() -> list[str]:
    specs = [find_spec(name) for name in ("rftkit", "rftkit_adapters")]
    return [str(Path(spec.origin).parent) for spec in specs if spec and spec.origin]


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]
