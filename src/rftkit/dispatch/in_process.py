"""Runs the agent in the trainer's own process."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

from rftkit.dispatch.assignment import Assignment
from rftkit.dispatch.base import Dispatcher
from rftkit.dispatch.host.agent import Agent, Execution
from rftkit.dispatch.host.loading import Handler, LoadError, load_handler, require_decorated
from rftkit.dispatch.host.threads import in_thread
from rftkit.dispatch.outcomes import Outcome, outcome_of_reply
from rftkit.dispatch.settings import AgentSettings
from rftkit.errors import UsageError
from rftkit.sdk.endpoints import managed_by

STOP_GRACE = 5.0

logger = logging.getLogger(__name__)


def import_timed_out(seconds: float) -> UsageError:
    return UsageError(
        f"The agent had not finished importing after {seconds:g} s. If its file starts a server, "
        'put that under `if __name__ == "__main__":`. Otherwise raise agent.start_timeout.'
    )


@contextmanager
def _exit_explained() -> Iterator[None]:
    """Makes an agent's `os._exit` print an error, or the trainer would seem to have finished."""
    exit_now, trainer = os._exit, os.getpid()

    def explained(status: int) -> NoReturn:
        if os.getpid() == trainer:  # a process that the agent forks ends this way, and rightly
            message = (
                f"error: os._exit({status}) was called in the trainer's process, where the agent "
                "runs, so the run has ended. Set agent.processes to run the agent apart, then run "
                "the same command to go on.\n"
            )
            os.write(2, message.encode())
            status = status or 1
        exit_now(status)

    os._exit = explained
    try:
        yield
    finally:
        if os._exit is explained:  # or else another run in this process is still using it
            os._exit = exit_now


class InProcessDispatcher(Dispatcher):
    """Calls the agent in other threads, since the runtime serves on this event loop."""

    def __init__(self, settings: AgentSettings, root: Path, handler: Handler | None = None) -> None:
        super().__init__(settings, root)
        self._handler = handler
        self._warned = False

    async def _start(self, endpoint: str) -> None:
        self._resources.enter_context(managed_by(endpoint))
        self._resources.enter_context(_exit_explained())
        seconds = self._settings.start_timeout
        try:
            self._agent = Agent(await asyncio.wait_for(in_thread(self._load), seconds))
        except LoadError as error:
            raise UsageError(str(error)) from None
        except asyncio.TimeoutError:
            raise import_timed_out(seconds) from None

    def _load(self) -> Handler:
        if self._handler is None:
            return load_handler(self._settings.targets[0], self._root)
        name = getattr(self._handler, "__name__", type(self._handler).__name__)
        return require_decorated(self._handler, name)

    async def _run(self, assignment: Assignment, cleanup: AsyncExitStack) -> Outcome:
        call, reply = self._agent.begin(assignment.payload())

        def stop_if_abandoned(error: object, *_: object) -> None:
            if error is not None and call.running:
                call.cancel()
                asyncio.get_running_loop().call_later(
                    STOP_GRACE, self._warn_if_stuck, call, assignment.rollout_id
                )

        cleanup.push(stop_if_abandoned)
        return outcome_of_reply(await reply)

    def _warn_if_stuck(self, call: Execution, rollout_id: str) -> None:
        if not call.running or self._warned:
            return
        self._warned = True
        logger.warning(
            "Rollout %s was cancelled but its agent is still running: blocking code cannot be "
            "stopped inside the trainer, and in an async handler it stalls the other rollouts. "
            "Set agent.processes to run the agent where it can be killed.",
            rollout_id,
        )
