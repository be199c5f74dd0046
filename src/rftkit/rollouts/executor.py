"""Fills one slot of a group: dispatches a rollout, holds it to its deadlines, and retries it."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

from rftkit.dispatch import Accepted, AgentSettings, Assignment, Dispatcher, Grader, Replied
from rftkit.records import (
    Blame,
    Cause,
    FailedRollout,
    Failure,
    Policy,
    Sampling,
    Slot,
    Status,
    Task,
    Trajectory,
)
from rftkit.rewards.rules import RewardRules
from rftkit.rollouts.quarantine import Quarantine
from rftkit.runtime import LiveRollout, Runtime
from rftkit.runtime.model.outside_model import OutsideModel
from rftkit.sdk.payload import OWN_PROVIDER
from rftkit.store import Store
from rftkit.tasks.agents.replay import is_replay

REWARD_GRACE = 10.0
"""Seconds for which a completed rollout may still report its reward."""

_OUTAGES = (Cause.DISPATCH_ERROR, Cause.UPSTREAM_ERROR, Cause.ENVIRONMENT_ERROR)
_WOULD_RECUR = (Cause.PROMPT_TOO_LONG, Cause.BAD_REQUEST)
# What the trainer itself learned of a rollout.
_Ending = Failure | Replied


@dataclass(frozen=True, slots=True)
class Filled:
    """A slot's last attempt, and every attempt that failed."""

    trajectory: Trajectory
    failures: list[FailedRollout]


class Executor:
    """Runs rollouts through a dispatcher, no more than `agent.concurrency` at a time."""

    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        dispatcher: Dispatcher,
        settings: AgentSettings,
        rules: RewardRules,
        grader: Grader | None,
    ) -> None:
        self._runtime, self._store, self._dispatcher = runtime, store, dispatcher
        self._settings, self.rules, self._grader = settings, rules, grader
        self._semaphore = asyncio.Semaphore(min(settings.concurrency, dispatcher.capacity or 2**31))
        self._quarantine = Quarantine(dispatcher.spare_workers)
        self.attempts = 0
        self.leases: Counter[int] = Counter()
        """How many open rollouts sample from each policy step."""

    async def fill(
        self,
        task: Task,
        sampling: Sampling,
        place: Callable[[], tuple[Slot, Policy]],
        outside: OutsideModel | None = None,
        stored: Trajectory | None = None,
    ) -> Filled:
        """Runs a rollout of `task`, and retries it for as long as the failure is not the model's.

        `place` is asked as each attempt starts, so that one which waited gets the newest weights.
        An `outside` model answers in the policy's place. With a `stored` rollout, nothing is run.
        """
        if stored:
            missed = self.rules.failed(stored, task)
            return Filled(stored, [missed] if missed else [])
        failures: list[FailedRollout] = []
        quarantine, retries, trajectory = self._quarantine, self._settings.retries, None
        cell = quarantine.first_cell(task.id)
        while True:
            room = outside.place() if outside else nullcontext()
            async with room, quarantine.entering(cell), self._semaphore:
                if trajectory and cell and quarantine.is_hopeless(task.id):
                    return Filled(trajectory, failures)
                slot, policy = place()
                trajectory = await self._attempt(task, sampling, slot, policy, cell, outside)
                failure = self.rules.failed(trajectory, task)
                if failure and failure.cause is Cause.WORKER_DIED:
                    retries += bool(retries and not cell)  # another task's fault, as likely as not
                    cell = quarantine.after_death(slot, cell)
                else:
                    quarantine.survived(task.id)
            failures += [failure] if failure else []
            if (
                not failure
                or failure.blame is Blame.MISS
                or failure.cause in _WOULD_RECUR
                or len(failures) > retries
            ):
                return Filled(trajectory, failures)
            if failure.cause in _OUTAGES:
                await asyncio.sleep(random.uniform(0.25, 0.5) * min(2 ** len(failures), 60))

    async def _attempt(
        self,
        task: Task,
        sampling: Sampling,
        slot: Slot,
        policy: Policy,
        cell: str | None,
        outside: OutsideModel | None,
    ) -> Trajectory:
        self.attempts += 1
        self.leases[policy.step] += 1
        try:
            live = await self._runtime.open_rollout(slot, policy, sampling, outside)
            live.takes_rewards = is_replay(task) or not (self._settings.command and self._grader)
            assignment = Assignment(
                rollout_id=live.id,
                wire_id=live.wire_id,
                task=task,
                sampling=sampling,
                model_name=policy.model,
                job_arn=self._runtime.job_arn,
                endpoint=self._runtime.url,
                timeout=self._settings.timeout,
                isolation_key=cell,
                answered_by=live.record.answered_by,
                route_confidence=outside.route_confidence if outside else None,
                call_key=live.call_key,
                replies=lambda: [turn.reply for turn in self._store.trajectory(live.id).turns],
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
                    last_call = None if ending.rewards else live.last_call_failure
                    failure = self.rules.failure_without_reward(last_call)
                    await self._runtime.settle(live, ending.rewards, failure, ending.metrics)
            finally:
                agent.cancel()
                await asyncio.wait([agent])

    async def _within_deadlines(self, live: LiveRollout, agent: asyncio.Task[_Ending]) -> _Ending:
        timeout = self._settings.timeout
        deadline = time.monotonic() + timeout
        first_call = min(self._settings.first_call_timeout, timeout)
        await asyncio.wait([agent], timeout=first_call)
        if not (agent.done() or _may_have_called(live)) and live.status is Status.PENDING:
            return Failure(
                Cause.NO_MODEL_CALL,
                f"No model call reached {self._runtime.url} in {first_call:g} seconds. If "
                "something slow comes first, such as a simulated user, raise "
                "agent.first_call_timeout.",
            )
        # The clock stands still while a call waits for a rate limit.
        while not agent.done() and (left := deadline + live.waited - time.monotonic()) > 0:
            await asyncio.wait([agent], timeout=left)
        if not agent.done():
            return Failure(Cause.TIMEOUT, f"Still running after {timeout:g} seconds.")
        return agent.result()

    async def _execute(self, live: LiveRollout, assignment: Assignment) -> _Ending:
        async with self._dispatcher.dispatch(assignment) as outcome:
            if isinstance(outcome, Failure):
                return _noting_neighbours(outcome, assignment)
            reply = outcome if isinstance(outcome, Replied) else Replied(None)
            # An agent that has both completed and replied has said all that it has to say.
            unreported = live.status is Status.PENDING and reply.may_report_later
            more_to_come = isinstance(outcome, Accepted) or (unreported and not self._grader)
            if isinstance(outcome, Accepted):
                await live.completed()
            if more_to_come and _may_have_called(live) and not reply.rewards:
                with suppress(TimeoutError):
                    await asyncio.wait_for(live.closed(), REWARD_GRACE)
            is_scored = reply.rewards or live.record.rewards or live.record.failure
            has_answered = live.turns or assignment.is_productions
            if self._grader and has_answered and not (is_scored or is_replay(assignment.task)):
                # Inside the block, while a command's folder still exists.
                return _keeping_metrics(live, await self._grader.grade(assignment, reply))
            if reply.if_unscored and self.rules.judge_weight is None:
                return reply.if_unscored
            return reply


def _may_have_called(live: LiveRollout) -> bool:
    """Production's calls go to the agent's own provider, and are heard of only at the end."""
    return live.called or live.record.answered_by in OWN_PROVIDER


def _keeping_metrics(live: LiveRollout, graded: _Ending) -> _Ending:
    """Adds a grader's metrics to any that the agent reported, which settling would prefer."""
    if isinstance(graded, Replied) and live.record.metrics:
        live.record = replace(live.record, metrics=live.record.metrics | graded.metrics)
    return graded


def _noting_neighbours(failure: Failure, assignment: Assignment) -> Failure:
    """Says of a worker's death whether it can be laid to this rollout's task."""
    if failure.cause is not Cause.WORKER_DIED:
        return failure
    isolated = assignment.isolation_key
    company = "no other task's rollouts" if isolated else "perhaps other tasks' rollouts"
    return Failure(failure.cause, f"{failure.error.rstrip('.')}, with {company} beside this one.")
