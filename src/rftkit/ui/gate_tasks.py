"""The tasks of a gate's report, and each one's conversations."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from rftkit.errors import RftError
from rftkit.evaluation.gate.recommendation import candidate_of
from rftkit.evaluation.gate.report import GateReport, TaskResult, cell_text
from rftkit.evaluation.gate.saved import (
    FOLDER,
    Unreadable,
    is_productions,
    read_report,
    report_files,
)
from rftkit.evaluation.scoring import comparing, floor_of, outcomes_of
from rftkit.records import Blame, Json, Trajectory
from rftkit.rewards.rules import RewardRules
from rftkit.store import Store
from rftkit.ui.conversation import card, conversation
from rftkit.ui.runs import Count, NotFound, Run
from rftkit.ui.texts import title_of

Change = Literal["worse", "better", "same", "lost"]
Show = Literal[Change, "failed"]

_PAGE = 20


@dataclass
class _Task:
    """It has no `result` if it was lost. `sides` are the candidate's and production's samples."""

    number: int
    result: TaskResult | None = None
    sides: tuple[list[Trajectory], list[Trajectory]] = field(default_factory=lambda: ([], []))

    @property
    def change(self) -> Change:
        if self.result is None:
            return "lost"
        if self.result.tuned == self.result.production:
            return "same"
        return "worse" if self.result.tuned < self.result.production else "better"

    @property
    def samples(self) -> list[Trajectory]:
        return [*self.sides[0], *self.sides[1]]


class _Gate(Run):
    """A report's store, whose rollouts go by the rules between different models."""

    def __init__(self, run: Run, store: Store, report: GateReport) -> None:
        super().__init__(run.name, store)
        self.config, self.report = run.config, report
        recorded = self.record.get("rules")
        self.rules = comparing(RewardRules(**recorded) if recorded else run.rules)
        self.tasks = {each.number: _Task(each.number, each) for each in report.tasks}
        for each in sorted(self.queries.counted(), key=_place):
            number = _place(each)[0]
            task = self.tasks.setdefault(number, _Task(number))
            task.sides[is_productions(each.rollout, report)].append(each)

    def blame(self, trajectory: Trajectory, rules: RewardRules | None = None) -> Blame | None:
        return self.rules.blame(trajectory)

    def matching(self, show: Show | None, position: int | None) -> list[_Task]:
        """The worst first and the lost last. `position` is that of one of the report's slices."""
        tasks = list(self.tasks.values())
        if position is not None:
            if position >= len(self.report.slices):
                raise NotFound(f"This report has no slice {position}.")
            wanted = self.report.slices[position]
            tasks = [
                task
                for task in tasks
                if task.result and cell_text(self.row_of(task).get(wanted.column)) == wanted.value
            ]
        return [task for task in tasks if show in (None, *self.kinds_of(task))]

    def kinds_of(self, task: _Task) -> list[Show]:
        has_failure = any(map(self.failure, task.samples))
        return [task.change, "failed"] if has_failure else [task.change]

    def row_of(self, task: _Task) -> Json:
        return self.row(task.samples[0].rollout) if task.samples else {}

    def listed(self, task: _Task) -> Json:
        failures = [
            {"side": side, "failure": failure, "blame": self.blame(each)}
            for side, samples in enumerate(task.sides)
            for each in samples
            if (failure := self.failure(each))
        ]
        shown = _line(task) | {"failures": failures}
        if task.result is None and (row := self.row_of(task)):
            shown["prompt"] = title_of(row)
        return shown

    def side(self, samples: list[Trajectory], chosen: int | None, is_worst: bool) -> Json | None:
        """One model's `chosen` sample, or else the worst or the best of those that count."""
        if not samples:
            return None
        everything = [each for task in self.tasks.values() for each in task.samples]
        floor = floor_of(everything, self.rules)
        threshold = self.record.get("success_threshold")
        outcomes = outcomes_of(dict(enumerate(samples)), floor, self.rules, threshold)
        values = {at: each.reward for at, each in outcomes.items()}
        if self.report.judged:
            verdicts = (each.rollout.score_details or {} for each in samples)
            values = {at: each["win"] for at, each in enumerate(verdicts) if "win" in each}
        if chosen is None or chosen >= len(samples):
            counting = [at for at, each in enumerate(samples) if self.rules.counts(each)]
            pick = min if is_worst else max
            chosen = pick(values, key=values.__getitem__, default=next(iter(counting), 0))
        trajectory = self.store.trajectory(samples[chosen].rollout.id)
        shown = card(self, trajectory)
        if chosen in outcomes and not self.report.judged:
            shown |= {"reward": outcomes[chosen].reward, "passed": outcomes[chosen].passed}
        return shown | {
            "conversation": conversation(trajectory.turns),
            "pageless": True,
            "sample": chosen,
            "samples": [
                {"value": values.get(at), "blame": self.blame(each)}
                for at, each in enumerate(samples)
            ],
        }


def task_list(
    run: Run, name: str, report: GateReport, show: Show | None, position: int | None, page: int
) -> Json:
    """A page of the tasks that match, with the counts of each kind in the same slice."""
    with suppress(RftError), _opened(run, name, report) as gate:
        kinds = (kind for task in gate.matching(None, position) for kind in gate.kinds_of(task))
        tasks = gate.matching(show, position)
        return {
            "tasks": [gate.listed(task) for task in tasks[page * _PAGE :][:_PAGE]],
            "kinds": Counter(kinds),
            "pages": -(-len(tasks) // _PAGE),
        }
    # A report may have been copied without its store, and its decision still stands.
    return {"tasks": [], "kinds": None, "pages": 0}


def gate_task_page(
    run: Run,
    number: Count,
    name: str | None = None,
    show: Show | None = None,
    slice: Count | None = None,
    ours: Count | None = None,
    theirs: Count | None = None,
) -> Json:
    """The candidate's worst sample of a task beside production's best, or the samples named."""
    files = report_files(run.store.run_dir)
    name = name or next(reversed(files), "")
    if name not in files:
        raise NotFound(f"{run.name} has no gate report {name}.")
    report = read_report(files[name])
    if isinstance(report, Unreadable):
        raise NotFound(report.reason)
    with _opened(run, name, report) as gate:
        task = gate.tasks.get(number)
        if task is None or not task.samples:
            raise NotFound(f"The report {name} has no task {number}.")
        order = [each.number for each in gate.matching(show, slice)]
        order = order if number in order else [number]
        at = order.index(number)
        return {
            **_line(task),
            "name": name,
            "candidate": candidate_of(report),
            "is_cascade": report.cascade is not None,
            "judged": report.judged,
            "task": gate.task(task.samples[0].rollout),
            "sides": [
                gate.side(task.sides[0], ours, is_worst=True),
                gate.side(task.sides[1], theirs, is_worst=False),
            ],
            "previous": order[at - 1] if at else None,
            "next": next(iter(order[at + 1 :]), None),
            "page": at // _PAGE,
        }


@contextmanager
def _opened(run: Run, name: str, report: GateReport) -> Iterator[_Gate]:
    with Store.read(run.store.run_dir / FOLDER / name) as store:
        yield _Gate(run, store, report)


def _place(trajectory: Trajectory) -> tuple[int, int]:
    slot = trajectory.rollout.slot
    assert slot is not None
    return slot.group, slot.index


def _line(task: _Task) -> Json:
    return {
        "number": task.number,
        "change": task.change,
        **(vars(task.result) if task.result else {}),
    }
