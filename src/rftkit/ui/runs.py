"""Finds the runs to show, and holds one open while a request is answered."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import Field

from rftkit.rewards.groups import Rules
from rftkit.store import Failure, Json, Rollout, Step, Store, Trajectory
from rftkit.store.database import FILE_NAME
from rftkit.store.standing import ENDED, standing

Count = Annotated[int, Field(ge=0, lt=2**53)]

# A project's folder, with its runs in `runs/`, is two levels above them.
_WITHIN = (f"*/{FILE_NAME}", f"*/*/{FILE_NAME}")


class NotFound(Exception):
    """The address names something that is not there."""


def find_runs(folders: Sequence[Path]) -> dict[str, Path]:
    """Each run by the shortest ending of its path that tells it from the others."""
    left = {run for folder in folders for run in _runs_in(folder.resolve())}
    named: dict[str, Path] = {}
    length = 1
    while left:
        endings = {run: "/".join(run.parts[-length:]) for run in left}
        uses = Counter(endings.values())
        named |= {name: run for run, name in endings.items() if uses[name] == 1}
        left, length = left - set(named.values()), length + 1
    return dict(sorted(named.items()))


def _runs_in(folder: Path) -> list[Path]:
    if (folder / FILE_NAME).is_file():
        return [folder]
    found = (file.parent for pattern in _WITHIN for file in folder.glob(pattern))
    # A run keeps a copy of its store in a folder of its own while it is mirrored.
    return [run for run in found if not (run.parent / FILE_NAME).exists()]


class Run:
    def __init__(self, name: str, store: Store) -> None:
        self.name, self.store, self.queries = name, store, store.queries()
        self.status, self.record = standing(store)
        self.config: Json = self.record.get("config", {})
        self._tasks: dict[str, dict[str, str]] = {}

    @cached_property
    def steps(self) -> list[Step]:
        return self.store.steps()

    @cached_property
    def rules(self) -> Rules:
        per_turn = self.config.get("train", {}).get("advantage") == "per_turn"
        error_reward = self.config.get("agent", {}).get("error_reward")
        return Rules(per_turn, error_reward, (self.config.get("judge") or {}).get("weight"))

    def heading(self) -> Json:
        return {
            "name": self.name,
            "status": self.status,
            "live": self.status not in ENDED,
            "model": self.config.get("model"),
            "steps": self.queries.last_step(),
            "planned": self.config.get("train", {}).get("steps"),
            "rollouts": self.queries.rollout_count(),
        }

    def rollout(self, rollout_id: str) -> Rollout:
        try:
            return self.store.rollout(rollout_id)
        except KeyError:
            raise NotFound(f"{self.name} has no rollout {rollout_id}.") from None

    def failure(self, trajectory: Trajectory, rules: Rules | None = None) -> Failure | None:
        """Training counts some rollouts as failed that their agents did not."""
        rollout = trajectory.rollout
        finished = rollout.slot and rollout.ended_at is not None
        return (rules or self.rules).failure(trajectory) if finished else rollout.failure

    def task(self, rollout: Rollout) -> dict[str, str]:
        """The columns of a rollout's task as text, the prompt first."""
        if rollout.slot is None:
            return {}
        task_id = rollout.slot.task_id
        if task_id not in self._tasks:
            try:
                row = self.store.task(task_id).row
            except KeyError:
                row = {}
            names = sorted(row, key=lambda name: name != "prompt")
            self._tasks[task_id] = {name: as_text(row[name]) for name in names}
        return self._tasks[task_id]


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
