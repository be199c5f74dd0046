"""Fills one slot of a group: dispatches a rollout, holds it to its deadlines, and retries it."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from rftkit.dispatch import Accepted, AgentSettings, Assignment, Dispatcher, Replied
from rftkit.rewards.groups import Rules
from rftkit.runtime import LiveRollout, Runtime
from rftkit.store import Cause, Failure, Policy, Sampling, Slot, Status, Store, Task, Trajectory

REWARD_GRACE = 10.0
"""Seconds for which a completed rollout may still report its reward."""

_OUTAGES = (Cause.DISPATCH_ERROR, Cause.UPSTREAM_ERROR)
# What the trainer itself learned: a failure, the rewards in the agent's reply, or nothing.
_Ending = Failure | list[float] | None


@dataclass(frozen=True, slots=True)
class Filled:
    """A slot's last attempt, and the failure of every attempt that had one, by rollout id."""

    trajectory: Trajectory
    failures: dict[str, Failure]


class Executor:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        dispatcher: Dispatcher,
        settings: AgentSettings,
        rules: Rules,
    ) -> None:
        self._runtime, self._store, self._dispatcher = runtime, store, dispatcher
        self._settings, self.rules = settings, rules
        self._room = asyncio.Semaphore(min(settings.concurrency, dispatcher.capacity or 2**31))
        self.attempts = 0
        self.leases: Counter[int] = Counter()
        """How many open rollouts sample from each policy step."""

    async def fill(
        self, task: Task, sampling: Sampling, place: Callable[[], tuple[Slot, Policy]]
    ) -> Filled:
        """`place` is asked as each attempt starts, so that one which waited gets new weights."""
        failures: dict[str, Failure] = {}
        while True:
            async with self._room:
                trajectory = await self._attempt(task, sampling, *place())
            if failure := self.rules.failure(trajectory):
                failures[trajectory.rollout.id] = failure
            if (
                not failure
                or self.rules.counts(trajectory)
                or failure.cause is Cause.PROMPT_TOO_LONG
                or len(failures) > self._settings.retries
            ):
                return Filled(trajectory, failures)
            if failure.cause in _OUTAGES:
                await asyncio.sleep(random.uniform(0.25, 0.5) * min(2 ** len(failures), 60))

    async def _attempt(
        self, task: Task, sampling: Sampling, slot: Slot, policy: Policy
    ) -> Trajectory:
        self.attempts += 1
        self.leases[policy.step] += 1
        try:
            live = await self._runtime.open_rollout(slot, policy, sampling)
            assignment = Assignment(
                rollout_id=live.id,
                wire_id=live.wire_id,
                task=task,
                sampling=sampling,
                model_name=policy.model,
                job_arn=self._runtime.job_arn,
                endpoint=self._runtime.url,
                timeout=self._settings.timeout,
            )
            await self._supervise(live, assignment)
        finally:
            self.leases -= Counter([policy.step])
        return self._store.trajectory(live.id)

    async def _supervise(self, live: LiveRollout, assignment: Assignment) -> None:
        # The agent has a task of its own so that the rollout can be settled before it is
        # cancelled. Otherwise it would report the cancellation, and hide the deadline.
        agent = asyncio.create_task(self._execute(live, assignment))
        ending: _Ending = Failure(Cause.INTERRUPTED, "The run was stopped.")
        try:
            ending = await self._within_deadlines(live, agent)
        finally:
            try:
                if isinstance(ending, Failure):
                    await self._runtime.settle(live, failure=ending)
                else:
                    await self._runtime.settle(
                        live, ending, None if ending else self._unscored(live)
                    )
            finally:
                agent.cancel()
                await asyncio.wait([agent])

    async def _within_deadlines(self, live: LiveRollout, agent: asyncio.Task[_Ending]) -> _Ending:
        timeout = self._settings.timeout
        first_call = min(self._settings.first_call_timeout, timeout)
        await asyncio.wait([agent], timeout=first_call)
        if not agent.done():
            if not live.called and live.status is Status.PENDING:
                return Failure(
                    Cause.NO_MODEL_CALL,
                    f"No model call reached {self._runtime.url} in {first_call:g} seconds.",
                )
            await asyncio.wait([agent], timeout=timeout - first_call)
        if not agent.done():
            return Failure(Cause.TIMEOUT, f"Still running after {timeout:g} seconds.")
        return agent.result()

    async def _execute(self, live: LiveRollout, assignment: Assignment) -> _Ending:
        async with self._dispatcher.dispatch(assignment) as outcome:
            if isinstance(outcome, Failure):
                return outcome
            rewards = outcome.rewards if isinstance(outcome, Replied) else None
            # An agent that has both completed and replied has said all that it has to say.
            more_to_come = isinstance(outcome, Accepted) or live.status is Status.PENDING
            if isinstance(outcome, Accepted):
                await live.completed()
            if more_to_come and live.called and not rewards:
                with suppress(TimeoutError):
                    await asyncio.wait_for(live.closed(), REWARD_GRACE)
            return rewards

    def _unscored(self, live: LiveRollout) -> Failure | None:
        """Without a reward, running out of room is the model's failure unless a judge decides."""
        blamed = live.trouble and live.trouble.cause.blames_model
        return live.trouble if blamed and self.rules.judge_weight is None else None
