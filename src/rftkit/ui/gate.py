"""A run's gate reports, each as a decision, and a gate that is still running."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from rftkit.errors import RftError
from rftkit.evaluation.gate.cascade_report import bill_at
from rftkit.evaluation.gate.recommendation import candidate_of, first_gate_command, recommend
from rftkit.evaluation.gate.report import GateReport
from rftkit.evaluation.gate.saved import Unreadable, read_report, report_files
from rftkit.records import Json
from rftkit.store import Store
from rftkit.ui.alarms import phase_alarms
from rftkit.ui.gate_tasks import Show, task_list
from rftkit.ui.runs import Count, NotFound, Run


def gate_page(
    run: Run,
    name: str | None = None,
    page: Count = 0,
    show: Show | None = None,
    slice: Count | None = None,
) -> Json:
    """The report of this name, or the latest. An unreadable one never gives way to an older."""
    reports = {each: read_report(path) for each, path in report_files(run.store.run_dir).items()}
    about = {
        "reports": [_summary(run, *each) for each in reports.items()],
        "measuring": measuring(run),
        "command": first_gate_command(run.store.run_dir, run.config),
    }
    name = name or next(reversed(reports), None)
    if name is None:
        return about
    if name not in reports:
        raise NotFound(f"{run.name} has no gate report {name}.")
    report = reports[name]
    if isinstance(report, Unreadable):
        return about | _summary(run, name, report)
    curve = report.cascade.curve if report.cascade else []
    return {
        **about,
        **vars(report),
        **_summary(run, name, report),
        **task_list(run, name, report, show, slice, page),
        "sentence": report.sentence,
        "evidence": report.evidence,
        "remedies": report.remedies,
        "left_out": report.left_out_sentence,
        "money_sentence": report.money and str(report.money),
        "curve": [asdict(each) | {"bill": bill_at(each, report.money)} for each in curve],
    }


def gate_summary(run: Run) -> Json:
    """The latest report in short, or else the command for a first one."""
    files = report_files(run.store.run_dir)
    if not files:
        return {"command": first_gate_command(run.store.run_dir, run.config)}
    name = next(reversed(files))
    return _summary(run, name, read_report(files[name]))


def _summary(run: Run, name: str, report: GateReport | Unreadable) -> Json:
    if isinstance(report, Unreadable):
        return {"name": name, "unreadable": report.reason}
    return {
        "name": name,
        "made_at": report.made_at,
        "verdict": report.verdict,
        "recommendation": recommend(report, run.store.run_dir),
        "candidate": candidate_of(report),
        "is_cascade": report.cascade is not None,
        "step": report.step,
        "is_outdated": run.best_policy_step not in (None, report.policy_step),
        "difference": report.difference,
        "judged": report.judged,
        "tuned": report.tuned,
        "production": report.production,
        "money": report.money,
        "lost": report.lost,
    }


def measuring(run: Run) -> Json | None:
    """How far a gate or an evaluation has got, if one is running."""
    if not run.measuring:
        return None
    for folder in run.measuring:
        # One of the folders is only for working in, and a store may be just being made.
        with suppress(RftError, KeyError):
            return _progress(run, folder)
    return {"alarms": []}


def _progress(run: Run, folder: Path) -> Json:
    with Store.read(folder) as store:
        work = store.run()["measuring"]
        attempts = [t for t in store.queries().counted() if t.rollout.started_at >= work["since"]]
        own = Run(run.name, store)
        # This store has no status of its own, and it is being written to.
        own.config, own.abandoned = run.config, False
        ended = [each for each in attempts if each.rollout.ended_at is not None]
        done = {each.rollout.slot for each in ended if own.rules.counts(each)}
        alarms = phase_alarms(f"Measuring {work['name']}", own.failed(ended), None)
        return {**work, "done": len(done), "alarms": list(alarms)}
