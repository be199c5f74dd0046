"""Where a run stands: whether it is going on, and which of its weights did best."""

from collections.abc import Collection, Sequence

from rftkit.records import Eval, Step
from rftkit.store.ownership import has_writer
from rftkit.store.run_record import RunRecord
from rftkit.store.store import Store

ENDED = ("completed", "failed", "stopped", "killed")
_MOST_LOST = 0.1


def run_status(store: Store) -> tuple[str, RunRecord]:
    """The run's status, which is `killed` if its process vanished, and the rest of its record."""
    # Asked before and after, because a run may begin or end while its record is being read.
    was_live = has_writer(store.run_dir)
    record = store.run()
    status = record.pop("status", "starting" if was_live else "stopped")
    if status not in ENDED and not (was_live or has_writer(store.run_dir)):
        status = "killed"
    return status, record


def last_active(store: Store, record: RunRecord) -> float:
    """When the run's latest process ended. If it was killed, its last sign of life."""
    if ended := record.get("ended_at"):
        return ended
    return max(record.get("active_at", 0), store.queries().last_rollout_time())


def best_of(evals: list[Eval], earliest: bool = False) -> Eval | None:
    """The highest validation reward or win rate, and by default the later of two that are equal.

    One that lost many of its tasks is passed over.
    All misses get the lowest floor, or with negative rewards a model that only missed would win.
    """
    floor = min((each.ranking["floor"] for each in evals if each.ranking), default=0.0)

    def merit(evaluation: Eval) -> tuple[float, int]:
        value = evaluation.metrics.get("win_rate", evaluation.reward_mean)
        if of := evaluation.ranking:
            value = (of["earned"] + of["missed"] * floor) / (of["finished"] + of["missed"])
        order = -evaluation.step if earliest else evaluation.step
        return -float("inf") if value is None else value, order

    return max((each for each in evals if not lost_many(each, evals)), key=merit, default=None)


def lost_many(evaluation: Eval, evals: Sequence[Eval]) -> bool:
    """Whether so many tasks have no score that the rest say little.

    A task that every validation loses, as one whose prompt is too long, tells against none.
    """
    always = min(each.lost for each in (evaluation, *evals))
    return evaluation.lost - always > _MOST_LOST * evaluation.tasks


def best_kept(evals: list[Eval], on_disk: Collection[int], latest: int) -> int:
    """The policy step for `best`. New rules can favour one whose checkpoint is gone."""
    kept = [each for each in evals if each.policy_step in on_disk or not on_disk]
    return best.policy_step if (best := best_of(kept)) else latest


def warm_started(steps: Sequence[Step]) -> Step | None:
    """The latest step of the run's warm start, if it has one."""
    return next((step for step in reversed(steps) if step.supervised), None)
