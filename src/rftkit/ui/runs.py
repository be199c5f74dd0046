"""Finds the runs to show, and holds one open while a request is answered."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated

from pydantic import Field

from rftkit.config.schema import DEFAULT_STEPS
from rftkit.errors import UsageError
from rftkit.evaluation.checkpoint_snapshot import policy_step_at
from rftkit.evaluation.gate.saved import report_files
from rftkit.migration import configured_rules, recorded_rules
from rftkit.records import (
    Blame,
    Cause,
    Eval,
    FailedRollout,
    Failure,
    Json,
    RolloutRecord,
    Status,
    Step,
    Task,
    Trajectory,
)
from rftkit.rewards.passing import given_reward, passes
from rftkit.rewards.rules import RewardRules
from rftkit.rewards.success import USUAL_TOP, threshold_for
from rftkit.rollouts.agent_outputs import MEASURED
from rftkit.store import Store
from rftkit.store.database import FILE_NAME
from rftkit.store.ownership import LOCK_NAME, has_writer
from rftkit.store.rollouts import INTERRUPTED
from rftkit.store.run_status import ENDED, run_status
from rftkit.ui.texts import columns_of

Count = Annotated[int, Field(ge=0, lt=2**53)]

# A project's folder, with its runs in `runs/`, is two levels above them.
_WITHIN = (f"*/{FILE_NAME}", f"*/*/{FILE_NAME}")
_BEFORE_ROLLOUTS = ("generating", "starting")


class NotFound(Exception):
    """The address names something that is not there."""


def find_runs(folders: Sequence[Path], known: Mapping[str, Path] | None = None) -> dict[str, Path]:
    """Each run by the shortest ending of its path that tells it from the others.

    One that is `known` keeps its name, since a page may have it open.
    """
    found = {run for folder in folders for run in _runs_in(folder.resolve())}
    named = {name: run for name, run in (known or {}).items() if run in found}
    length = 1
    while left := found - set(named.values()):
        endings = {run: "/".join(run.parts[-length:]) for run in found}
        uses = Counter(endings.values())
        named |= {endings[run]: run for run in left if uses[endings[run]] == 1}
        length += 1
    return dict(sorted(named.items()))


def folder_of(name: str, runs: Mapping[str, Path]) -> Path:
    """A link may be older than the dashboard, and name a run by another ending of its path."""
    if name in runs:
        return runs[name]
    alike = [each for each, folder in runs.items() if folder.as_posix().endswith(f"/{name}")]
    if len(alike) > 1:
        raise NotFound(f"Several runs are named {name}: {', '.join(alike)}. Choose one of them.")
    if not alike:
        raise NotFound(f"There is no run named {name}.")
    return runs[alike[0]]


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
        self.config = self.record.get("config", {})
        self._rows: dict[str, Json] = {}

    @cached_property
    def steps(self) -> list[Step]:
        return self.store.steps()

    @cached_property
    def evals(self) -> list[Eval]:
        return self.store.evals()

    @cached_property
    def rules(self) -> RewardRules:
        """The reward rules of the config that the run last started with."""
        return configured_rules(self.config)

    def rules_of(self, record: Step | Eval | None) -> RewardRules:
        """The rules that a step or validation went by."""
        return recorded_rules(record.rules, self.config) if record else self.rules

    def validation_rules(self, step: int) -> RewardRules:
        return self.rules_of(self._evals.get(step))

    def consumer(self, group: int) -> Step | None:
        """The step that trained on a group, which overlap can put after the one it was run for."""
        return next((step for step in self.steps if group in step.groups), None)

    @cached_property
    def _evals(self) -> dict[int, Eval]:
        return {each.step: each for each in self.evals}

    @cached_property
    def last_step(self) -> int:
        return self.queries.last_step()

    @cached_property
    def planned(self) -> int | None:
        """The steps that an unfinished run will have, unless it stops early or counts epochs."""
        train = self.config.get("train")
        if not train or train.get("epochs") or self.status == "completed":
            return None
        steps: int = DEFAULT_STEPS if train.get("steps") is None else train["steps"]
        return steps + self.warm_start_steps + self.queries.steps_gone_back()

    @property
    def warm_start_steps(self) -> int:
        """The fewest that it will have, which is 0 until its transcripts are chosen."""
        return int(self.record.get("warm_start", {}).get("steps", 0))

    @property
    def is_warming(self) -> bool:
        """Whether the next step is one of the warm start."""
        is_unfinished = self.last_step < max(1, self.warm_start_steps)
        return bool(self.config.get("warm_start")) and is_unfinished

    @cached_property
    def threshold(self) -> float | None:
        """What the run recorded as a success, or else what its config says."""
        given = self.config.get("eval", {}).get("success_threshold")
        return self.record.get("success_threshold", threshold_for(given, ()))

    @cached_property
    def best_policy_step(self) -> int | None:
        """That of the checkpoint which `export` and the gate take, if the folder holds one."""
        with suppress(OSError, ValueError, KeyError):  # the link may be moving just now
            return policy_step_at(self.store.run_dir / "best")
        return None

    @cached_property
    def measuring(self) -> list[Path]:
        """The folders that an evaluation or a gate is writing to now."""
        locks = self.store.run_dir.glob(f"{MEASURED}/*/{LOCK_NAME}")
        return [lock.parent for lock in locks if has_writer(lock.parent)]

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
            "measuring": bool(self.measuring),
            "gates": self._gates_stamp(),
        }

    def _gates_stamp(self) -> str:
        """It changes when a report comes or goes, or the newest changes, so that pages follow."""
        files = list(report_files(self.store.run_dir).values())
        with suppress(IndexError, OSError):
            return f"{len(files)} {files[-1].stat().st_mtime_ns}"
        return ""

    def rollout(self, rollout_id: str) -> RolloutRecord:
        try:
            return self.store.rollout(rollout_id.strip())
        except KeyError:
            raise NotFound(f"{self.name} has no rollout {rollout_id}.") from None

    def failure(self, trajectory: Trajectory, rules: RewardRules | None = None) -> Failure | None:
        """Why a rollout failed. Training counts some as failed that their agents did not."""
        rollout = trajectory.rollout
        may_be_open = rollout.status is Status.READY or (
            rollout.status is Status.PENDING and rollout.slot is not None
        )
        if self.abandoned and may_be_open and self.queries.is_open(rollout.id):
            return INTERRUPTED  # before its reward came, as the store will say on resuming
        finished = rollout.slot and rollout.ended_at is not None
        return (rules or self.rules).failure(trajectory) if finished else rollout.failure

    def blame(self, trajectory: Trajectory, rules: RewardRules | None = None) -> Blame | None:
        """Whose fault a failure of a trainer's rollout was, by the rules of its time."""
        slot = trajectory.rollout.slot
        failure = self.failure(trajectory, rules)
        if slot is None or failure is None:
            return None
        if failure.cause is Cause.INTERRUPTED:
            return Blame.ENVIRONMENT
        if slot.split != "train":
            return self.validation_rules(slot.step).blame(trajectory)
        return (rules or self.rules_of(self.consumer(slot.group))).blame(trajectory)

    def is_settled(self, rollout: RolloutRecord) -> bool:
        """Whether a rollout has all that it will get: its turns, its reward and its score."""
        judged = self.rules.judge_weight is not None and rollout.slot is not None
        rewarded = rollout.status is Status.REWARD_RECEIVED and not judged
        return bool(rewarded or rollout.failure or rollout.consumed)

    def passed(self, trajectory: Trajectory) -> bool | None:
        """Whether a teacher's rollout is good enough to be imitated. None if it has no reward."""
        slot = trajectory.rollout.slot
        if not (slot and slot.split == "teacher"):
            return None
        if self.failure(trajectory):
            return False if self.blame(trajectory) is Blame.MISS else None
        if given_reward(trajectory) is None:
            return None
        given = (self.config.get("warm_start") or {}).get("min_reward")
        if given is not None:
            return passes(trajectory, self.rules, given, given)
        least = self.config.get("eval", {}).get("success_threshold")
        return passes(trajectory, self.rules, USUAL_TOP if least is None else least)

    def failed(self, trajectories: Iterable[Trajectory]) -> list[FailedRollout]:
        """The records that a trainer would count and word for these."""
        failed = []
        for each in trajectories:
            slot, failure = each.rollout.slot, self.failure(each)
            if slot and failure:
                blame = self.blame(each) or Blame.OTHER
                task = Task(slot.task_id, {})
                failed.append(
                    FailedRollout(each.rollout.id, task, failure.cause, failure.error, blame)
                )
        return failed

    def row(self, rollout: RolloutRecord) -> Json:
        """The row of a rollout's task, which is empty if it has none."""
        if rollout.slot is None:
            return {}
        task_id = rollout.slot.task_id
        if task_id not in self._rows:
            try:
                self._rows[task_id] = self.store.task(task_id).row
            except KeyError:
                self._rows[task_id] = {}
        return self._rows[task_id]

    def task(self, rollout: RolloutRecord) -> dict[str, str]:
        return columns_of(self.row(rollout))
