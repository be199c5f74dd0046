"""Validation tasks under the weights of two steps."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Literal

from rftkit.rewards.validation import floor_of, reward_of
from rftkit.store import Json, Rollout, Trajectory
from rftkit.store.standing import best_of
from rftkit.ui.conversation import card, conversation
from rftkit.ui.runs import Count, NotFound, Run

Change = Literal["better", "worse", "same", "unknown"]

_PAGE = 50


def validation_page(
    run: Run,
    before: Count | None = None,
    after: Count | None = None,
    change: Change | None = None,
    page: Count = 0,
) -> Json:
    chosen = _chosen(run, before, after)
    sides, floor = _compared(run, chosen)
    rewards = {
        task: [_mean(run, side.get(task, []), floor) for side in sides]
        for task in sorted({*sides[0], *sides[1]})
    }
    changes = {task: _change(*pair) for task, pair in rewards.items()}
    tasks = [task for task in rewards if change in (None, changes[task])]
    rows = [
        {
            "number": task,
            "rewards": rewards[task],
            "change": changes[task],
            "samples": [card(run, side[task][0]) if task in side else None for side in sides],
        }
        for task in tasks[page * _PAGE :][:_PAGE]
    ]
    counts = dict(Counter(changes.values()))
    return {**chosen, "tasks": rows, "changes": counts, "pages": -(-len(tasks) // _PAGE)}


def task_page(
    run: Run,
    number: Count,
    before: Count | None = None,
    after: Count | None = None,
    sample: Count = 0,
) -> Json:
    rollouts = list(run.store.rollouts(split="validation", group=number))
    if not rollouts:
        raise NotFound(f"{run.name} has no validation task {number}.")
    chosen, by_step = _chosen(run, before, after), _by(run, rollouts, "step")
    # The floor takes every other task to find, and only a failure has a use for it.
    floor = _compared(run, chosen)[1] if any(each.failure for each in rollouts) else 0.0
    sides = []
    for side in ("before", "after"):
        samples = by_step.get(chosen[side], [])[sample:]
        trajectory = run.store.trajectory(samples[0].rollout.id) if samples else None
        sides.append(
            trajectory and {**card(run, trajectory), "conversation": conversation(trajectory.turns)}
        )
    return {
        **chosen,
        "task": run.task(rollouts[0]),
        "history": [[step, _mean(run, samples, floor)] for step, samples in by_step.items()],
        "samples": max(map(len, by_step.values())),
        "sides": sides,
    }


def _chosen(run: Run, before: int | None, after: int | None) -> Json:
    """By default, the first weights against the best of the later ones."""
    evals = run.store.evals()
    best, later = best_of(evals), best_of(evals[1:] or evals)
    return {
        "evals": evals,
        "best": best and best.step,
        "before": (evals[0].step if evals else 0) if before is None else before,
        "after": (later.step if later else 0) if after is None else after,
    }


def _compared(run: Run, chosen: Json) -> tuple[list[dict[int, list[Trajectory]]], float]:
    """The samples of each task before and after, and one floor for both, as in `rftkit eval`."""
    sides = [
        _by(run, run.store.rollouts(split="validation", step=chosen[side]), "group")
        for side in ("before", "after")
    ]
    everything = (each for side in sides for samples in side.values() for each in samples)
    return sides, floor_of(everything, run.rules)


def _by(run: Run, rollouts: Iterable[Rollout], field: str) -> dict[int, list[Trajectory]]:
    """The last attempt at each sample, under a field of its slot."""
    attempts: dict[int, dict[int, Rollout]] = defaultdict(dict)
    for rollout in rollouts:
        if rollout.slot:
            attempts[getattr(rollout.slot, field)][rollout.slot.index] = rollout
    return {
        key: [run.queries.outline(each[index]) for index in sorted(each)]
        for key, each in attempts.items()
    }


def _mean(run: Run, samples: list[Trajectory], floor: float) -> float | None:
    rewards = (reward_of(each, floor, run.rules) for each in samples)
    counted = [reward for reward in rewards if reward is not None]
    return fmean(counted) if counted else None


def _change(before: float | None, after: float | None) -> Change:
    if before is None or after is None:
        return "unknown"
    return "same" if after == before else "better" if after > before else "worse"
