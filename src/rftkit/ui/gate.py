"""A run's gate reports, and one task's two conversations."""

from dataclasses import asdict

from rftkit.evaluation import gate_reports
from rftkit.evaluation.gate_reports import BASELINE_STEP, POLICY_STEP, GateReport, saved_reports
from rftkit.records import Json
from rftkit.store import Store
from rftkit.ui.conversation import card, conversation
from rftkit.ui.runs import Count, NotFound, Run

_PAGE = 50


def gate_page(run: Run, name: str | None = None, page: Count = 0) -> Json:
    """The report of this name, or the latest."""
    reports = saved_reports(run.store.run_dir)
    if not reports and name is None:
        return {"names": []}
    name = name or list(reports)[-1]
    report = _named(reports, name, run)
    return {
        **asdict(report),
        "name": name,
        "names": list(reports),
        "sentence": report.sentence,
        "tasks": report.tasks[page * _PAGE :][:_PAGE],
        "pages": -(-len(report.tasks) // _PAGE),
    }


def gate_task_page(run: Run, name: str, number: Count) -> Json:
    """The tuned model's worst sample of a task, beside the production model's best."""
    order = [each.number for each in _named(saved_reports(run.store.run_dir), name, run).tasks]
    if number not in order:
        raise NotFound(f"The report {name} has no task {number}.")
    with Store.read(run.store.run_dir / gate_reports.FOLDER / name) as store:
        own, sides = Run(name, store), []
        own.config = run.config
        for step, pick in ((POLICY_STEP, min), (BASELINE_STEP, max)):
            attempts = store.rollouts(step=step, group=number)
            last = {each.slot.index: each for each in attempts if each.slot}
            rollout = pick(last.values(), key=lambda each: sum(each.rewards or ()))
            trajectory = store.trajectory(rollout.id)
            talk = conversation(trajectory.turns)
            sides.append({**card(own, trajectory), "conversation": talk, "pageless": True})
        task = own.task(rollout)
    at = order.index(number)
    previous, following = order[at - 1] if at else None, next(iter(order[at + 1 :]), None)
    return {"task": task, "sides": sides, "previous": previous, "next": following}


def _named(reports: dict[str, GateReport], name: str, run: Run) -> GateReport:
    if name not in reports:
        raise NotFound(f"{run.name} has no gate report {name}.")
    return reports[name]
