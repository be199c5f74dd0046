"""Spreads rollouts over worker processes, and replaces those that die, hang or may leak."""

import asyncio
from abc import abstractmethod
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rftkit.dispatch.assignment import Assignment
from rftkit.dispatch.base import Dispatcher
from rftkit.dispatch.host.results import HandlerResult
from rftkit.dispatch.in_process import import_timed_out
from rftkit.dispatch.outcomes import DispatchFailed, Outcome, outcome_of_reply
from rftkit.dispatch.settings import AgentSettings
from rftkit.errors import UsageError
from rftkit.records import Cause, Json

STOP_GRACE = 2.0


class Process(Protocol):
    """A worker process, on this machine or another."""

    @property
    def alive(self) -> bool: ...

    async def start(self) -> None:
        """Launch it and load the agent, or raise `UsageError`."""

    async def call(self, key: str, payload: Json) -> HandlerResult:
        """Raises `DispatchFailed` if the process dies first."""

    async def stop(self, key: str) -> None:
        """Cancel a call. Returns once the handler has really ended, or the process has."""

    async def kill(self) -> None: ...


@dataclass(eq=False)
class _Worker:
    process: Process
    started: asyncio.Task[UsageError | None]
    isolation_key: str | None = None
    active: int = 0  # rollouts now
    served: int = 0  # rollouts ever
    stopping: int = 0  # cancelled rollouts that have yet to end


class PoolDispatcher(Dispatcher):
    """The base of dispatchers that keep worker processes. A subclass implements `_spawn`.

    A worker whose cancelled rollout will not stop is retired: another takes its place at once, and
    it is killed when its other rollouts have ended. Isolated rollouts get extra workers, which are
    retired from the start.
    """

    def __init__(self, settings: AgentSettings, root: Path) -> None:
        super().__init__(settings, root)
        self._size = settings.processes or 1
        self._limit = settings.rollouts_per_process or float("inf")
        self._workers: list[_Worker] = []
        self._retired: set[_Worker] = set()
        self._changed = asyncio.Event()

    @abstractmethod
    def _spawn(self, endpoint: str) -> Process:
        """A new process, not yet started, for the runtime at `endpoint`."""

    async def _start(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self.spare_workers = self._size
        if each := self._settings.rollouts_per_process:
            self.capacity = each * self._size
        self._workers = [self._new_worker() for _ in range(self._size)]
        for worker in self._workers:
            if error := await worker.started:
                raise error

    def _begin_shutdown(self) -> None:
        everyone = [*self._workers, *self._retired]
        self._workers, self._retired = [], set()
        self._changed.set()
        for worker in everyone:
            self._in_background(self._kill(worker))

    async def _run(self, assignment: Assignment, cleanup: AsyncExitStack) -> Outcome:
        worker = await self._acquire(assignment.isolation_key)
        cleanup.callback(self._release, worker)
        if not worker.started.done():
            await asyncio.wait([worker.started])
        if error := "It was shut down." if worker.started.cancelled() else worker.started.result():
            self._retire(worker)
            raise DispatchFailed(
                Cause.DISPATCH_ERROR, f"A worker process could not restart. {error}"
            )

        def stop_if_abandoned(error: object, *_: object) -> None:
            if error is not None:
                worker.stopping += 1
                self._in_background(self._stop_or_retire(worker, assignment.rollout_id))

        cleanup.push(stop_if_abandoned)
        reply = await worker.process.call(assignment.rollout_id, assignment.payload())
        return outcome_of_reply(reply)

    async def _acquire(self, isolation_key: str | None) -> _Worker:
        while self._workers:
            if worker := self._isolated(isolation_key) if isolation_key else self._least_busy():
                worker.active += 1
                worker.served += 1
                if worker.served == self._settings.restart_after:
                    self._retire(worker)
                return worker
            self._changed.clear()
            await self._changed.wait()
        raise DispatchFailed(Cause.DISPATCH_ERROR, "The worker processes have been shut down.")

    def _least_busy(self) -> _Worker | None:
        for worker in [w for w in self._workers if not w.process.alive]:
            self._retire(worker)
        free = [w for w in self._workers if w.active < self._limit and not w.stopping]
        return min(free, key=lambda w: (not w.started.done(), w.active), default=None)

    def _isolated(self, key: str) -> _Worker:
        most = min(self._limit, self._settings.restart_after or self._limit)
        same_key = (w for w in self._retired if w.isolation_key == key and w.process.alive)
        worker = next((w for w in same_key if w.served < most), None) or self._new_worker()
        worker.isolation_key = key
        self._retired.add(worker)
        return worker

    def _release(self, worker: _Worker) -> None:
        worker.active -= 1
        self._kill_if_drained(worker)

    async def _stop_or_retire(self, worker: _Worker, key: str) -> None:
        try:
            await asyncio.wait_for(worker.process.stop(key), STOP_GRACE)
        except asyncio.TimeoutError:
            self._retire(worker)
        worker.stopping -= 1
        self._changed.set()

    def _retire(self, worker: _Worker) -> None:
        if worker in self._workers:
            self._workers[self._workers.index(worker)] = self._new_worker()
            self._retired.add(worker)
            self._kill_if_drained(worker)

    def _kill_if_drained(self, worker: _Worker) -> None:
        self._changed.set()
        if worker in self._retired and not worker.active:
            self._retired.remove(worker)
            self._in_background(self._kill(worker))

    def _new_worker(self) -> _Worker:
        process = self._spawn(self._endpoint)
        return _Worker(process, asyncio.create_task(self._launch(process)))

    async def _launch(self, process: Process) -> UsageError | None:
        try:
            await asyncio.wait_for(process.start(), self._settings.start_timeout)
        except UsageError as error:
            return error
        except asyncio.TimeoutError:
            return import_timed_out(self._settings.start_timeout)
        return None

    async def _kill(self, worker: _Worker) -> None:
        worker.started.cancel()
        await asyncio.wait([worker.started])
        await worker.process.kill()
