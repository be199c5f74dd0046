"""Validation tasks under the weights of two steps."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean
from typing import Literal

from rftkit.evaluation.scoring import floor_of, outcomes_of
from rftkit.records import Json, RolloutRecord, Trajectory
from rftkit.rewards.rules import RewardRules
from rftkit.store.queries import Filter
from rftkit.store.run_status import best_of, lost_many
from rftkit.ui.conversation import card, conversation
from rftkit.ui.interruptions import interrupted_by_step, with_interrupted
from rftkit.ui.runs import Count, NotFound, Run

Change = Literal["better", "worse", "same", "unknown"]
Result = Literal["failing", "passing", "scored", "judged", "unscored"]

_PAGE = 50
_Side = dict[int, list[Trajectory]]
_Floors = Callable[[RewardRules], float]


@dataclass(frozen=True)
class _TaskResult:
    """One task's samples at one step: their mean reward, and the positions of those that failed.

    If they `are_judged`, the mean is their share of wins against the base model's.
    """

    samples: list[Trajectory]
    mean: float | None
    scored: int
    failing: list[int]
    knows_success: bool
    are_judged: bool

    @property
    def result(self) -> Result:
        if self.failing:
            return "failing"
        if self.are_judged:
            return "judged"
        if not self.scored:
            return "unscored"
        return "passing" if self.knows_success else "scored"

    @property
    def first_shown(self) -> int:
        """The sample to show first, which is one that failed if any did."""
        return self.failing[0] if self.failing else 0

    def verdict(self) -> Json:
        return {"result": self.result, "failing": self.failing, "scored": self.scored}


_Tasks = dict[int, tuple[_TaskResult, _TaskResult]]


def validation_page(
    run: Run,
    before: Count | None = None,
    after: Count | None = None,
    change: Change | None = None,
    page: Count = 0,
    result: Result | None = None,
) -> Json:
    chosen, interrupted = _chosen(run, before, after), interrupted_by_step(run, "validation")
    tasks, _ = _compared(run, chosen)
    listed = _matching(tasks, change, result)
    return {
        **chosen,
        "evals": [with_interrupted(each, interrupted) for each in chosen["evals"]],
        "tasks": [_row(run, number, *tasks[number]) for number in listed[page * _PAGE :][:_PAGE]],
        "changes": dict(Counter(_change(*pair) for pair in tasks.values())),
        "results": dict(Counter(later.result for _, later in tasks.values())),
        "unfit": [each.step for each in run.evals if lost_many(each, run.evals)],
        "threshold": run.threshold,
        "pages": -(-len(listed) // _PAGE),
        "first": None if chosen["evals"] else _first_validation(run),
    }


def task_page(
    run: Run,
    number: Count,
    before: Count | None = None,
    after: Count | None = None,
    sample: Count | None = None,
    change: Change | None = None,
    result: Result | None = None,
) -> Json:
    """One task, with its `previous` and `next` and its `page` in the list under these filters."""
    rollouts = list(run.store.rollouts(split="validation", group=number))
    if not rollouts:
        raise NotFound(f"{run.name} has no validation task {number}.")
    chosen, by_step = _chosen(run, before, after), _by(run, rollouts, "step")
    # Reading every other task is slow, and only a filter or a failure's floor has a use for them.
    if change or result or any(each.failure for each in rollouts):
        tasks, floors = _compared(run, chosen)
        listed = _matching(tasks, change, result)
    else:
        floors, listed = _floors([]), [*range(chosen["evals"][0].tasks if chosen["evals"] else 0)]
    earlier = [task for task in listed if task < number]
    later = _result_of(run, by_step.get(chosen["after"], []), floors)
    sample = later.first_shown if sample is None else sample
    sides = []
    for side in ("before", "after"):
        samples = by_step.get(chosen[side], [])[sample:]
        trajectory = run.store.trajectory(samples[0].rollout.id) if samples else None
        sides.append(
            trajectory and {**card(run, trajectory), "conversation": conversation(trajectory.turns)}
        )
    return {
        **chosen,
        **later.verdict(),
        "task": run.task(rollouts[0]),
        "history": [[step, _result_of(run, each, floors).mean] for step, each in by_step.items()],
        "sample": sample,
        "samples": max(map(len, by_step.values())),
        "sides": sides,
        "previous": earlier[-1] if earlier else None,
        "next": next((task for task in listed if task > number), None),
        "page": len(earlier) // _PAGE if number in listed else 0,
    }


def _first_validation(run: Run) -> Literal["begun", "awaited", "absent"]:
    """Why a run has no validation to show."""
    queries = run.queries
    if run.status == "validating" or queries.count(Filter(queries.rollout_count(), "validation")):
        return "begun"
    # A trainer records its config once its model has loaded, and validates straight after.
    return (
        "awaited" if run.starting or ("started_at" in run.record and not run.config) else "absent"
    )


def _row(run: Run, number: int, before: _TaskResult, after: _TaskResult) -> Json:
    shown = (side.samples[after.first_shown :] or side.samples for side in (before, after))
    return {
        **after.verdict(),
        "number": number,
        "rewards": [before.mean, after.mean],
        "change": _change(before, after),
        "samples": [card(run, samples[0]) if samples else None for samples in shown],
    }


def _chosen(run: Run, before: int | None, after: int | None) -> Json:
    """The two steps to compare: by default the first, and the best of the later ones."""
    evals = run.evals
    best, later = best_of(evals), best_of(evals[1:] or evals)
    return {
        "evals": evals,
        "best": best and best.step,
        "before": (evals[0].step if evals else 0) if before is None else before,
        "after": (later.step if later else 0) if after is None else after,
    }


def _compared(run: Run, chosen: Json) -> tuple[_Tasks, _Floors]:
    """Each task before and after, and the reward of a miss among them."""
    before, after = (
        _by(run, run.store.rollouts(split="validation", step=chosen[side]), "group")
        for side in ("before", "after")
    )
    floors = _floors([before, after])
    tasks = {
        task: (
            _result_of(run, before.get(task, []), floors),
            _result_of(run, after.get(task, []), floors),
        )
        for task in sorted({*before, *after})
    }
    return tasks, floors


def _matching(tasks: _Tasks, change: Change | None, result: Result | None) -> list[int]:
    return [
        number
        for number, (before, after) in tasks.items()
        if change in (None, _change(before, after)) and result in (None, after.result)
    ]


def _floors(sides: list[_Side]) -> _Floors:
    """The reward of a miss under given rules. Both sides share it, as in `rftkit eval`."""
    everything = [each for side in sides for samples in side.values() for each in samples]
    return cache(partial(floor_of, everything))


def _by(run: Run, rollouts: Iterable[RolloutRecord], field: str) -> _Side:
    """The last attempt at each sample, under a field of its slot."""
    attempts: dict[int, dict[int, RolloutRecord]] = defaultdict(dict)
    for rollout in rollouts:
        if rollout.slot:
            attempts[getattr(rollout.slot, field)][rollout.slot.index] = rollout
    return {
        key: [run.queries.outline(each[index]) for index in sorted(each)]
        for key, each in attempts.items()
    }


def _result_of(run: Run, samples: list[Trajectory], floors: _Floors) -> _TaskResult:
    slot = samples[0].rollout.slot if samples else None
    rules = run.validation_rules(slot.step) if slot else run.rules
    outcomes = outcomes_of(dict(enumerate(samples)), floors(rules), rules, run.threshold)
    mean = fmean(each.reward for each in outcomes.values()) if outcomes else None
    verdicts = (each.rollout.score_details or {} for each in samples)
    wins = [each["win"] for each in verdicts if "win" in each]
    if wins:
        mean = fmean(wins)
    failing = [at for at, each in outcomes.items() if each.passed is False]
    return _TaskResult(samples, mean, len(outcomes), failing, run.threshold is not None, bool(wins))


def _change(before: _TaskResult, after: _TaskResult) -> Change:
    if before.mean is None or after.mean is None:
        return "unknown"
    return (
        "same" if after.mean == before.mean else "better" if after.mean > before.mean else "worse"
    )
