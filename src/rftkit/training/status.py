"""The run's record of where it stands, and of what it has used so far."""

import time
from dataclasses import asdict
from typing import Unpack

from rftkit.rollouts.services import Services
from rftkit.store import Store
from rftkit.store.run_record import RunRecord


async def set_status(store: Store, new_status: str, **fields: Unpack[RunRecord]) -> None:
    """Records the run's status, and in `entered_at` the time at which it first had each."""
    entered = store.run().get("entered_at", {})
    now = time.time()
    entered.setdefault(new_status, now)
    fields |= {"status": new_status, "entered_at": entered, "active_at": now}
    await store.set_run(**fields)


class Totals:
    """Adds what this process has used to what the run had used before."""

    def __init__(self, store: Store, services: Services) -> None:
        self._before = store.run().get("totals", {})
        self._services = services

    def now(self) -> dict[str, float]:
        used: dict[str, float] = {"rollouts": self._services.executor.attempts}
        if judge := self._services.judge:
            used |= {f"judge_{name}": amount for name, amount in asdict(judge.spend).items()}
        return self._before | {name: self._before.get(name, 0) + used[name] for name in used}
