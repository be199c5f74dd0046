"""`agent.grader`: the user's function that scores a command, or an agent that gave no reward."""

import asyncio
import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rftkit.dispatch.assignment import Assignment
from rftkit.dispatch.host.agent import Agent
from rftkit.dispatch.host.loading import Handler, LoadError, load_function
from rftkit.dispatch.host.threads import in_thread
from rftkit.dispatch.outcomes import Replied, outcome_of_reply, sanitised
from rftkit.dispatch.settings import AgentSettings
from rftkit.errors import UsageError
from rftkit.records import Cause, Failure, Json
from rftkit.sdk.context import ContextData, RolloutContext, open_rollouts
from rftkit.sdk.payload import Address
from rftkit.sdk.rollout import Rollout


class Grader:
    """Calls the grader in the trainer's process, off its event loop, wherever the agent ran."""

    def __init__(self, settings: AgentSettings, root: Path) -> None:
        self._settings, self._root = settings, root
        self._caller = Agent(self._call)

    async def start(self) -> None:
        """Import the function, and check that it can be called as it will be."""
        target, seconds = str(self._settings.grader), self._settings.start_timeout
        try:
            loading = in_thread(load_function, target, self._root, "grader")
            self._function: Handler = await asyncio.wait_for(loading, seconds)
        except LoadError as error:
            raise UsageError(str(error)) from None
        except asyncio.TimeoutError:
            raise UsageError(
                f"The grader had not finished importing after {seconds:g} s. Raise "
                "agent.start_timeout."
            ) from None
        try:
            signature = inspect.signature(self._function)
            self._takes_folder = bool(self._settings.command) and "folder" in signature.parameters
            signature.bind("task", "result", **self._options(None))
        except (TypeError, ValueError):
            raise UsageError(
                f"The grader {target} must be a function of (task, result). With agent.command it "
                "may also take `folder`."
            ) from None

    async def grade(self, assignment: Assignment, reply: Replied) -> Replied | Failure:
        """`reply` with the grader's reward. Its exceptions are blamed as the agent's own are."""
        call, pending = self._caller.begin({"assignment": assignment, "reply": reply})
        try:
            outcome = outcome_of_reply(await pending)
        finally:
            call.cancel()
        if isinstance(outcome, Failure):
            failure = Failure(outcome.cause, f"In the grader: {outcome.error}")
            return sanitised(failure, assignment)
        if isinstance(outcome, Replied) and outcome.rewards:
            return replace(outcome, metrics=reply.metrics | outcome.metrics)
        return reply

    async def _call(self, job: Json) -> Any:
        assignment, reply = job["assignment"], job["reply"]
        address = Address(assignment.endpoint, "", assignment.job_arn, assignment.wire_id)
        rollout = Rollout(address, None, assignment.payload())
        open_rollouts.add(rollout)
        try:
            # In the rollout, so that `environment_failed` works, and untrained, so that a wrapped
            # client's calls go to its own model.
            with RolloutContext(ContextData(rollout=rollout), True, None):
                options = self._options(reply.folder)
                given = await asyncio.to_thread(
                    self._function, rollout.task, reply.result, **options
                )
                given = await given if inspect.isawaitable(given) else given
        except Exception:
            if not rollout._environment_error:
                raise
        finally:
            open_rollouts.discard(rollout)
        if error := rollout._environment_error:
            return {"status": "error", "cause": Cause.ENVIRONMENT_ERROR.value, "error": error}
        return given if isinstance(given, Mapping) else {"reward": given}

    def _options(self, folder: Path | None) -> Json:
        return {"folder": folder} if self._takes_folder else {}
