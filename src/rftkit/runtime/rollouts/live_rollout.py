"""The state machine of one rollout: pending, ready, then rewarded or failed."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from rftkit.records import Failure, Json, Policy, RolloutRecord, Sampling, Status
from rftkit.runtime.errors import ApiError, RolloutClosed
from rftkit.runtime.model.outside_model import OutsideModel
from rftkit.runtime.rollouts.causes import host_knows_better, recorded_failure
from rftkit.runtime.rollouts.reports import CompleteRollout, Report, UpdateReward
from rftkit.store.rollouts import UNSETTLED, Recorder, Saved

_REMEMBERED_CALLS = 16

_TRANSITIONS = {
    Status.PENDING: (Status.READY, Status.REWARD_RECEIVED, Status.FAILED),
    Status.READY: (Status.REWARD_RECEIVED, Status.FAILED),
    Status.REWARD_RECEIVED: (),
    Status.FAILED: (),
}


@dataclass(slots=True, eq=False)
class GatewayCall:
    """A model call. `digest` is its request's, and `retry` is how often its client has retried."""

    number: int
    digest: bytes
    retry: int = 0
    received: bool = False
    abandoned: bool = False
    interrupt: asyncio.Timeout | None = None

    def abandon(self) -> None:
        self.abandoned = True
        if self.interrupt and not self.interrupt.expired():
            self.interrupt.reschedule(0)


class LiveRollout:
    """A rollout in progress. A change of its status is stored before anyone hears of it."""

    def __init__(
        self, saved: Saved, policy: Policy, sampling: Sampling, recorder: Recorder
    ) -> None:
        self.id = saved.rollout.id
        self.wire_id = self.id
        self.call_key = ""
        """Like `wire_id`, but it cannot report, so a model that has a shell may see it."""
        self.takes_rewards = True
        self.policy = policy
        self.sampling = sampling
        self.secret_digest = saved.secret_digest
        self.record = saved.rollout
        self.status = saved.rollout.status
        self.sample_key: str | None = None
        self.outside: OutsideModel | None = None
        self.waited = 0.0
        """Seconds that its calls wait for a rate limit. A wait counts in full as it begins."""
        self._waits_until = 0.0
        self.recorded: set[str] = set()
        """The ids of the records of production's calls that have come."""
        self.recording = asyncio.Lock()
        self._settled = False
        self.called = False
        self.last_call_failure: Failure | None = None
        self.turns = 0
        self._reported: Failure | None = None
        self._recorder = recorder
        self._receipts = saved.receipts
        self._calls = 0
        self._in_flight: list[GatewayCall] = []
        self._recent: list[GatewayCall] = []
        self._lock = asyncio.Lock()
        self.sampling_over = self.status is not Status.PENDING
        self._changed = asyncio.Event()

    async def completed(self) -> None:
        await self._until(lambda: self.status is not Status.PENDING)

    async def closed(self) -> None:
        await self._until(lambda: not _TRANSITIONS[self.status])

    @property
    def busy(self) -> bool:
        return bool(self._in_flight) or self._lock.locked()

    def response_id(self, number: int) -> str:
        return f"chatcmpl-{self.id}-{number}"

    def number_of(self, response_id: str) -> int | None:
        """The call that got `response_id`, or None if it is no id of this rollout's."""
        numbers = range(self._calls, 0, -1)
        return next((n for n in numbers if self.response_id(n) == response_id), None)

    def restore_calls(self) -> None:
        """Carry on from the turns in the store."""
        latest = self._recorder.latest_turns(self.id, _REMEMBERED_CALLS)
        self._recent = [GatewayCall(n, digest, received=got) for n, digest, got in reversed(latest)]
        self._calls = latest[0][0] if latest else 0
        self.turns = sum(call.received for call in self._recent)

    def seal(self) -> None:
        """Accept nothing more but repeats of earlier reports."""
        self._settled = self.sampling_over = True

    def admit(self) -> None:
        """Note that the agent has reached us, or refuse it if sampling is over."""
        if self.sampling_over:
            raise self.closed_error()
        self.called = True

    def note_pause(self, seconds: float) -> None:
        """A call is about to wait for a rate limit. Calls that wait together count once."""
        now = time.monotonic()
        self.waited += max(0.0, now + seconds - max(now, self._waits_until))
        self._waits_until = max(self._waits_until, now + seconds)
        if self.outside:
            self.outside.note_pause(seconds)

    def closed_error(self) -> RolloutClosed:
        status = "closing" if self.status is Status.PENDING else self.status.value
        return RolloutClosed(
            f"Trajectory {self.id} is not in valid status for sampling. Current status: {status}",
            code="rollout_closed",
        )

    def begin_call(self, digest: bytes, retry: int) -> tuple[GatewayCall, GatewayCall | None]:
        """The new call, and the earlier one that it repeats if the client says it is retrying."""
        self._calls += 1
        call = GatewayCall(self._calls, digest, retry)
        earlier = self._take_earlier(call) if retry else None
        self._in_flight.append(call)
        self._recent = [*self._recent[1 - _REMEMBERED_CALLS :], call]
        return call, earlier

    def end_call(self, call: GatewayCall) -> None:
        self._in_flight.remove(call)

    async def report(self, report: Report) -> bool:
        """Take the agent's report. The result is False for one that changes nothing."""
        async with self._lock:
            if self._is_repeat(report):
                return False
            if isinstance(report, UpdateReward) and not self.takes_rewards:
                return False
            if self._settled or report.target not in _TRANSITIONS[self.status]:
                raise RolloutClosed(
                    f"Cannot transition trajectory {self.id} to {report.target.value} "
                    f"from current status: {self.status.value}"
                )
            receipts = {**self._receipts, report.target.value: report.receipt}
            # Until the trainer settles it, its reward may be on the way.
            if self.record.slot and report.target is Status.READY:
                receipts[UNSETTLED] = True
            rewards = self._rewards_in(report) if isinstance(report, UpdateReward) else None
            failure, metrics = None, None
            if isinstance(report, CompleteRollout):
                failure, metrics = report.failure, report.metrics
            await self._change(report.target, rewards, failure, metrics, receipts)
            self._reported = failure
            return True

    async def settle(
        self, rewards: list[float] | None, failure: Failure | None, metrics: dict[str, float] | None
    ) -> RolloutRecord:
        """End the rollout with what the trainer saw, which only fills gaps in a closed one."""
        async with self._lock:
            if self._settled:
                return self.record
            if _TRANSITIONS[self.status]:
                scored = Status.REWARD_RECEIVED if rewards else Status.READY
                status = Status.FAILED if failure else scored
                receipts = {k: v for k, v in self._receipts.items() if k != UNSETTLED}
                await self._change(status, rewards or None, failure, metrics, receipts)
            elif failure and self._reported and host_knows_better(self._reported, failure):
                await self._change(self.status, None, failure, metrics, self._receipts)
            elif metrics and not self.record.metrics:
                record = replace(self.record, metrics=metrics)
                await self._recorder.update_rollout(record, self._receipts, ())
                self.record = record
            self.seal()
            return self.record

    def _take_earlier(self, call: GatewayCall) -> GatewayCall | None:
        same = [c for c in self._recent if c.digest == call.digest and c.retry < call.retry]
        # An agent may ask the same thing twice on purpose, so a call that failed is the likelier.
        failed = [c for c in same if not c.received and c not in self._in_flight]
        if not same:
            return None
        self._recent.remove(earlier := (failed or same)[-1])
        return earlier

    def _is_repeat(self, report: Report) -> bool:
        earlier, receipt = self._receipts.get(report.target.value), report.receipt
        if earlier and earlier["content"] == receipt["content"]:
            return True
        if earlier and receipt["token"] and earlier["token"] == receipt["token"]:
            raise ApiError("This ClientToken was already used for a different request.", 409)
        # Saying "ready" adds nothing to a rollout that is ready or has its reward.
        succeeded = self.status in (Status.READY, Status.REWARD_RECEIVED)
        return report.target is Status.READY and succeeded

    def _rewards_in(self, report: UpdateReward) -> list[float]:
        if not report.turn_rewards:
            return report.rewards
        in_flight = {call.number for call in self._in_flight}
        numbers = [n for n in self._recorder.received_numbers(self.id) if n not in in_flight]
        return report.merged([self.response_id(number) for number in numbers])

    async def _change(
        self,
        status: Status,
        rewards: list[float] | None,
        failure: Failure | None,
        metrics: dict[str, float] | None,
        receipts: Json,
    ) -> None:
        self.sampling_over = True
        for call in self._in_flight:
            call.abandon()
        failure = recorded_failure(failure, self.last_call_failure)
        record = replace(
            self.record,
            status=Status.FAILED if failure else status,
            rewards=rewards,
            failure=failure,
            metrics=self.record.metrics or metrics or None,
            ended_at=time.time(),
            waited=self.waited,
        )
        in_flight = [call.number for call in self._in_flight]
        await self._recorder.update_rollout(record, receipts, in_flight)
        # Not the record's status, if that is our own verdict: the agent's next report is in order.
        self.record, self.status, self._receipts, self._recent = record, status, receipts, []
        self._changed.set()

    async def _until(self, reached: Callable[[], bool]) -> None:
        while not reached():
            self._changed.clear()
            await self._changed.wait()
