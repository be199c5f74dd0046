"""Finds the runs to show, and holds one open while a request is answered."""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import Field

from rftkit.errors import UsageError
from rftkit.records import Blame, Eval, Failure, Json, Rollout, Status, Step, Trajectory
from rftkit.rewards.rules import RewardRules
from rftkit.store import Store
from rftkit.store.database import FILE_NAME
from rftkit.store.rollouts import INTERRUPTED
from rftkit.store.run_status import ENDED, run_status

Count = Annotated[int, Field(ge=0, lt=2**53)]

# A project's folder, with its runs in `runs/`, is two levels above them.
_WITHIN = (f"*/{FILE_NAME}", f"*/*/{FILE_NAME}")
_BEFORE_ROLLOUTS = ("generating", "starting")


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
    try:
        if (folder / FILE_NAME).is_file():
            return [folder]
    except PermissionError:
        raise UsageError(f"{folder} is private to another user. Ask them for a copy.") from None
    found = (file.parent for pattern in _WITHIN for file in folder.glob(pattern))
    # A run keeps a copy of its store in a folder of its own while it is mirrored.
    return [run for run in found if not (run.parent / FILE_NAME).exists()]


class Run:
    """A run as it stands now. `abandoned` says that nothing will finish its pending rollouts."""

    def __init__(self, name: str, store: Store) -> None:
        self.name, self.store, self.queries = name, store, store.queries()
        self.status, self.record = run_status(store)
        self.live, self.starting = self.status not in ENDED, self.status in _BEFORE_ROLLOUTS
        self.abandoned = self.starting or not self.live
        self.config: Json = self.record.get("config", {})
        self._tasks: dict[str, dict[str, str]] = {}

    @cached_property
    def steps(self) -> list[Step]:
        return self.store.steps()

    @cached_property
    def rules(self) -> RewardRules:
        """The reward rules of the config that the run last started with."""
        agent = self.config.get("agent", {})
        later = {"on_error": agent["on_error"]} if "on_error" in agent else {}
        return RewardRules.recorded(self._first_rules | later)

    def rules_of(self, record: Step | Eval | None) -> RewardRules:
        """The rules that a step or validation went by. In 0.1.0 a validation recorded none."""
        return RewardRules.recorded(record.rules or self._first_rules) if record else self.rules

    def validation_rules(self, step: int) -> RewardRules:
        return self.rules_of(self._evals.get(step))

    def consumer(self, group: int) -> Step | None:
        """The step that trained on a group, which overlap can put after the one it was run for."""
        return next((step for step in self.steps if group in step.groups), None)

    @cached_property
    def _evals(self) -> dict[int, Eval]:
        return {each.step: each for each in self.store.evals()}

    @property
    def _first_rules(self) -> Json:
        """The config's rules, as far as 0.1.0 had them."""
        return {
            "per_turn": self.config.get("train", {}).get("advantage") == "per_turn",
            "error_reward": self.config.get("agent", {}).get("error_reward"),
            "judge_weight": (self.config.get("judge") or {}).get("weight"),
        }

    @cached_property
    def last_step(self) -> int:
        return self.queries.last_step()

    @property
    def planned(self) -> int | None:
        steps: int | None = self.config.get("train", {}).get("steps")
        supervised: int = self.record.get("warm_start", {}).get("steps", 0)
        return None if steps is None else steps + supervised

    @property
    def next_step(self) -> int | None:
        """The step that the run is on, or would be on if it were resumed."""
        trains = "started_at" in self.record and self.status != "completed"
        has_more = self.planned is None or self.last_step < self.planned
        return self.last_step + 1 if trains and has_more else None

    def heading(self) -> Json:
        return {
            "name": self.name,
            "status": self.status,
            "live": self.live,
            "model": self.config.get("model"),
            "steps": self.last_step,
            "planned": self.planned,
            "next_step": self.next_step,
            "rollouts": self.queries.rollout_count(),
            "ended_at": self.record.get("ended_at"),
        }

    def rollout(self, rollout_id: str) -> Rollout:
        try:
            return self.store.rollout(rollout_id.strip())
        except KeyError:
            raise NotFound(f"{self.name} has no rollout {rollout_id}.") from None

    def failure(self, trajectory: Trajectory, rules: RewardRules | None = None) -> Failure | None:
        """Why a rollout failed. Training counts some as failed that their agents did not."""
        rollout = trajectory.rollout
        if self.abandoned and rollout.status is Status.READY and self.queries.is_open(rollout.id):
            return INTERRUPTED  # before its reward came, as the store will say on resuming
        finished = rollout.slot and rollout.ended_at is not None
        return (rules or self.rules).failure(trajectory) if finished else rollout.failure

    def blame(self, trajectory: Trajectory, rules: RewardRules | None = None) -> Blame | None:
        """Whose fault a failure of a trainer's rollout was, by the rules of its time."""
        slot = trajectory.rollout.slot
        if slot is None or not self.failure(trajectory, rules):
            return None
        if slot.split != "train":
            return self.validation_rules(slot.step).blame(trajectory)
        return (rules or self.rules_of(self.consumer(slot.group))).blame(trajectory)

    def is_settled(self, rollout: Rollout) -> bool:
        """Whether a rollout has all that it will get: its turns, its reward and its score."""
        judged = self.rules.judge_weight is not None and rollout.slot is not None
        rewarded = rollout.status is Status.REWARD_RECEIVED and not judged
        return bool(rewarded or rollout.failure or rollout.trained)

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
