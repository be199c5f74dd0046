"""Tells the runtime how a rollout ended."""

import asyncio
import contextvars
import functools
import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rftkit.errors import UsageError
from rftkit.sdk import production_calls
from rftkit.sdk.context import current_rollout
from rftkit.sdk.endpoints import is_managed
from rftkit.sdk.payload import address_of, as_dict
from rftkit.sdk.results import InvalidReward, as_rewards, cause_of
from rftkit.sdk.rollout import Rollout
from rftkit.sdk.service_errors import FeedbackError, is_closed_reply

if TYPE_CHECKING:
    from rftkit.sdk.models import RolloutMetadata

logger = logging.getLogger("rftkit")

MAX_ERROR_CHARACTERS = 4000
_THREADS = 128


class Reporter:
    """Sends one rollout's reports. Each blocks until delivered, or raises `FeedbackError`."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._address = rollout._address
        self._seconds = _deadline()
        self._failed = False
        self.metrics: dict[str, float] = {}
        # A trainer that started this process sums up its failures itself.
        self._level = logging.INFO if is_managed() else logging.WARNING

    def log(self, what: str) -> None:
        logger.log(self._level, "Rollout %s %s", self._address.id, what)

    def complete(self) -> None:
        if voided := self._voided():
            self.fail(voided)
        else:
            self._complete({"Status": "ready"}, self._seconds)

    def fail(self, error: str, cause: str = "agent_error", seconds: float | None = None) -> None:
        if self._rollout._environment_error:
            error, cause = self._rollout._environment_error, "environment_error"
        elif self._rollout._refusal and cause == "agent_error":
            error, cause = self._rollout._refusal, "bad_request"
        elif cause == "skipped" and self._address.on_sagemaker:
            return  # There it means that the service has dealt with the rollout already.
        error = self._address.redact(error)[:MAX_ERROR_CHARACTERS]
        level = logging.INFO if cause in ("cancelled", "skipped") else self._level
        logger.log(level, "Rollout %s failed: %s", self._address.id, error)
        fields = {"Status": "failed"}
        if not self._address.on_sagemaker:
            # A lone surrogate, as in an undecodable file name, is not valid in JSON.
            fields.update(Error=error.encode(errors="replace").decode(), Cause=cause)
        self._failed = True
        self._complete(fields, seconds or self._seconds)

    def reward(self, reward: object, *, complete_first: bool) -> None:
        """Sends the reward. An invalid one fails the rollout, and then raises `InvalidReward`."""
        try:
            fields = self._reward_fields(as_rewards(reward))
        except InvalidReward as error:
            self.fail(str(error), "invalid_reward")
            raise
        if complete_first or (self._voided() and not self._failed):
            self.complete()
        if self._failed:
            self.log("has failed, so its reward is not sent.")
        else:
            self._post("/update-reward", fields, self._seconds)

    def _voided(self) -> str | None:
        """Why the rollout must not be scored, however its handler ends."""
        return self._rollout._environment_error or self._rollout._refusal

    def _complete(self, fields: dict[str, Any], seconds: float) -> None:
        if self.metrics and not self._address.on_sagemaker:
            fields = {**fields, "Metrics": self.metrics}
        self._post("/complete-rollout", fields, seconds)

    def _reward_fields(self, returned: list[float]) -> dict[str, Any]:
        if self._address.on_sagemaker:
            return {"Rewards": self._rollout._turn_rewards.as_list(returned)}
        rewards, by_turn = self._rollout._turn_rewards.by_response_id(returned)
        return {"Rewards": rewards, "TurnRewards": by_turn} if by_turn else {"Rewards": rewards}

    def _post(self, path: str, fields: dict[str, Any], seconds: float) -> None:
        calls = self._rollout._production_calls
        if calls and not calls.is_reported:
            # They go first, since a rollout that has ended takes no more turns.
            self._send(production_calls.PATH, calls.report(), seconds)
            calls.is_reported = True
        self._send(path, fields, seconds)

    def _send(self, path: str, fields: dict[str, Any], seconds: float) -> None:
        # Imported at the first report, so that a cold start in production does not pay for it.
        from rftkit.sdk import transport

        try:
            transport.post(self._address, path, fields, seconds)
        except FeedbackError as error:
            text = str(error)
            unknown = error.status == 404 and "trajectory" in text.lower()
            if not unknown and not is_closed_reply(error.status, text):
                raise
            # Any other closed state may be our own earlier attempt, whose reward is still due.
            self._failed |= "status: failed" in text
            self.log(f"is no longer open: {text}")


def _deadline() -> float:
    """For how many seconds one call is retried."""
    text = os.environ.get("RFT_FEEDBACK_DEADLINE") or "120"
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise UsageError(f"RFT_FEEDBACK_DEADLINE must be a positive number of seconds, not {text!r}.")


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """The pool for async callers' reports. In a loop's own they would queue behind agents' work."""
    return ThreadPoolExecutor(_THREADS, thread_name_prefix="rftkit-feedback")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)


def report_in_thread(report: Callable[..., None], *args: Any) -> "asyncio.Future[None]":
    """Start a report off the event loop. It goes on even if the caller is then cancelled."""
    work = _threads().submit(contextvars.copy_context().run, report, *args)
    return asyncio.shield(asyncio.wrap_future(work))


class RolloutFeedbackClient:
    """Reports one rollout by hand. `rft_handler` does this for you.

    Calls are retried until `RFT_FEEDBACK_DEADLINE`, then raise `FeedbackError`. A rollout that
    the service has closed or does not know gets a logged warning.
    """

    def __init__(self, metadata: "dict[str, Any] | RolloutMetadata") -> None:
        address = address_of(as_dict(metadata, "metadata"))
        rollout = current_rollout()
        if rollout is None or rollout._address != address:
            rollout = Rollout(address) if address else None
        self._reporter = Reporter(rollout) if rollout else None

    def complete_rollout(self, status: str = "ready") -> None:
        """End the rollout's model calls, as `ready` for a reward or as `failed`."""
        if status not in ("ready", "failed"):
            raise UsageError(f"status must be 'ready' or 'failed', not {status!r}.")
        if status == "failed":
            self.report_error("The agent reported the rollout as failed.")
        elif reporter := self._in_training():
            reporter.complete()

    def update_reward(self, reward: float | list[float]) -> None:
        """Send one reward for the rollout, or one for each model call."""
        if reporter := self._in_training():
            reporter.reward(reward, complete_first=False)

    def report_complete(self, reward: float | list[float]) -> None:
        """`complete_rollout`, then `update_reward`."""
        if reporter := self._in_training():
            reporter.reward(reward, complete_first=True)

    def report_error(self, error: str | BaseException, reward: float | None = None) -> None:
        """Fail the rollout. `reward` is not sent, because a failed rollout accepts none.

        Given the exception itself, it recognises an outage as `rft_handler` does.
        """
        if reporter := self._in_training():
            reporter.fail(str(error), cause_of(error))

    async def complete_rollout_async(self, status: str = "ready") -> None:
        await report_in_thread(self.complete_rollout, status)

    async def update_reward_async(self, reward: float | list[float]) -> None:
        await report_in_thread(self.update_reward, reward)

    async def report_complete_async(self, reward: float | list[float]) -> None:
        await report_in_thread(self.report_complete, reward)

    async def report_error_async(
        self, error: str | BaseException, reward: float | None = None
    ) -> None:
        await report_in_thread(self.report_error, error, reward)

    def _in_training(self) -> Reporter | None:
        if self._reporter is None:
            logger.warning("The metadata names no rollout, so there is nothing to report.")
        return self._reporter
