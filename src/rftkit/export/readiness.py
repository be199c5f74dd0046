"""Keeps a plain `export` from shipping a checkpoint that is of no use."""

from rftkit.errors import UsageError
from rftkit.evaluation.checkpoint_snapshot import CheckpointSnapshot
from rftkit.evaluation.gate.report import GateReport
from rftkit.evaluation.gate.saved import Unreadable, latest_report, read_reports
from rftkit.evaluation.usefulness import why_useless
from rftkit.store import Store


def require_useful(model: CheckpointSnapshot) -> None:
    """Raises `UsageError` for a `best` checkpoint that nobody would ship knowingly."""
    with Store.read(model.run_dir) as store:
        problem = why_useless(model.policy_step, store.run(), store.steps(), store.evals())
    if problem is None:
        return
    raise UsageError(
        f"{model.run_dir} has no model worth exporting, as {problem}. To export a checkpoint "
        "all the same, name it with --step, as in --step latest."
    )


def latest_verdict(model: CheckpointSnapshot) -> str:
    """What the gate last said of these weights, or that it has said nothing."""
    if report := latest_report(model.run_dir, model.policy_step):
        return f"Gate: {report.sentence}"
    advice = "Before you switch to them, run `rftkit eval` with --gate 0.05."
    reports = list(read_reports(model.run_dir).values())
    if unreadable := [each for each in reports if isinstance(each, Unreadable)]:
        return f"Gate: its verdict is not known. {unreadable[-1].reason} {advice}"
    if reports and isinstance(latest := reports[-1], GateReport):
        return (
            f"Gate: none has run on these weights. Its latest verdict, on those after step "
            f"{latest.step}, was: {latest.verdict}. {advice}"
        )
    return f"Gate: none has run on these weights. {advice}"
