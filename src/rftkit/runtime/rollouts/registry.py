"""Finds the rollout that a request names, in memory or else in the store."""

import asyncio
import hmac
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import islice

from rftkit.records import Policy, RolloutRecord, Sampling, Slot, Status
from rftkit.runtime import wire_ids
from rftkit.runtime.errors import ApiError
from rftkit.runtime.model.outside_model import OutsideModel
from rftkit.runtime.rollouts.live_rollout import LiveRollout
from rftkit.runtime.rollouts.reports import Report
from rftkit.store.rollouts import Recorder, Saved

ACCOUNT = "000000000000"
_KEPT_IN_MEMORY = 2048


@dataclass(frozen=True, slots=True)
class Standalone:
    """How to serve rollouts when there is no trainer to open them.

    With no `model`, the model server's first one is used. `open` accepts any plain rollout id.
    """

    model: str = ""
    sampling: Sampling = field(default_factory=Sampling)
    open: bool = False


class Rollouts:
    """The live rollouts by id. A trainer's stay until it settles them, and others form an LRU."""

    def __init__(
        self,
        recorder: Recorder,
        standalone: Standalone | None,
        on_end: Callable[[RolloutRecord], None],
    ) -> None:
        self._recorder = recorder
        self._standalone = standalone
        self._defaults = standalone or Standalone()
        self._on_end = on_end
        self._live: OrderedDict[str, LiveRollout] = OrderedDict()

    def __len__(self) -> int:
        return len(self._live)

    async def open(
        self,
        slot: Slot | None,
        policy: Policy,
        sampling: Sampling,
        outside: OutsideModel | None = None,
    ) -> LiveRollout:
        secret = wire_ids.new_secret()
        pending = _pending(wire_ids.new_id(), slot, policy.step)
        if outside:
            pending = replace(pending, answered_by=outside.name)
        saved = Saved(pending, wire_ids.digest(secret), {})
        attempt = await self._recorder.add_rollout(saved.rollout, saved.secret_digest)
        live = LiveRollout(saved, policy, sampling, self._recorder)
        live.outside = outside
        live.wire_id = f"{live.id}.{secret}"
        live.call_key = f"{live.id}.{wire_ids.new_secret()}"
        if slot:
            live.sample_key = f"{slot.split}/{slot.step}/{slot.group}/{slot.index}/{attempt}"
        return self._keep(live)

    async def find(self, wire_id: str, may_open: bool) -> LiveRollout:
        """The rollout that `wire_id` opens. With `may_open`, a new plain id starts one."""
        rollout_id, secret = wire_ids.split(wire_id)
        plain = secret is None and may_open and self._defaults.open
        if plain and not wire_ids.is_plain(rollout_id):
            raise ApiError(
                "A rollout id is 1 to 256 letters, digits and _.:@- and must not look like a key."
            )
        live = self._lookup(rollout_id) if secret or plain else None
        if live is None and plain:
            await self._recorder.add_rollout(_pending(rollout_id, None, 0), None)
            live = self._lookup(rollout_id)
        if live and secret and hmac.compare_digest(live.call_key, wire_id):
            return live
        digest = wire_ids.digest(secret) if secret else b""
        if live is None or not hmac.compare_digest(live.secret_digest or b"", digest):
            raise ApiError(f"Trajectory {rollout_id} not found for account {ACCOUNT}", 404)
        return live

    async def report(self, report: Report, may_open: bool) -> None:
        # An agent that hangs up must not leave the store and our memory disagreeing.
        await asyncio.shield(self._report(report, may_open))

    async def _report(self, report: Report, may_open: bool) -> None:
        live = await self.find(report.trajectory_id, may_open)
        if report.trajectory_id == live.call_key:
            raise ApiError("This key is only for model calls. Report with the payload's id.", 403)
        if await live.report(report) and self._standalone and report.target is not Status.READY:
            self.end(live)

    def end(self, live: LiveRollout) -> None:
        if self._live.pop(live.id, None):
            self._on_end(live.record)

    def _lookup(self, rollout_id: str) -> LiveRollout | None:
        if live := self._live.get(rollout_id):
            self._live.move_to_end(rollout_id)
            return live
        saved = self._recorder.saved(rollout_id)
        if saved is None:
            return None
        policy = Policy(self._defaults.model, saved.rollout.policy_step)
        live = LiveRollout(saved, policy, self._defaults.sampling, self._recorder)
        if self._standalone and not saved.rollout.slot:
            live.restore_calls()
            return self._keep(live)
        live.seal()
        return live

    def _keep(self, live: LiveRollout) -> LiveRollout:
        if self._standalone and (excess := len(self._live) + 1 - _KEPT_IN_MEMORY) > 0:
            idle = (old.id for old in self._live.values() if not old.busy)
            for rollout_id in list(islice(idle, excess)):
                del self._live[rollout_id]
        self._live[live.id] = live
        return live


def _pending(rollout_id: str, slot: Slot | None, policy_step: int) -> RolloutRecord:
    return RolloutRecord(
        id=rollout_id,
        slot=slot,
        policy_step=policy_step,
        status=Status.PENDING,
        rewards=None,
        failure=None,
        consumed=False,
        started_at=time.time(),
        ended_at=None,
    )
