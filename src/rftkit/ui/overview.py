"""A run's story: each stage with what it added and cost, where the run is now, and its result."""

from collections.abc import Sequence
from dataclasses import asdict

from rftkit.evaluation.gate.recommendation import export_command
from rftkit.evaluation.stages import GRPO, WARM_START, StageGain, grpo_validations, stage_gains
from rftkit.evaluation.usefulness import why_useless
from rftkit.records import Blame, Json, Trajectory
from rftkit.rollouts.failures import count_failures
from rftkit.store.run_status import best_of, last_active, warm_started
from rftkit.ui.alarms import phase_alarms, unfinished_step, validation_alarms
from rftkit.ui.curves import curves_page
from rftkit.ui.gate import gate_summary, measuring
from rftkit.ui.runs import Run

_RECORDED = ("error", "stop_reason", "started_at", "totals", "teacher", "warm_start")


def overview(run: Run) -> Json:
    curves = curves_page(run)
    has_teacher = (run.config.get("warm_start") or {}).get("model") or "teacher" in run.record
    taught = run.queries.counted("teacher") if has_teacher else []
    is_validated = any(each.step == run.last_step for each in run.evals)
    validating = [] if is_validated else run.queries.counted("validation", run.last_step)
    collecting = unfinished_step(run, run.last_step + 1)
    others = len(taught) + len(validating) + sum(each["rollouts"] for each in curves["evals"])
    gains = {gain.stage: _gain(gain) for gain in stage_gains(run.store)}
    tuned = best_of(grpo_validations(run.evals))
    return {
        **{key: run.record.get(key) for key in _RECORDED},
        **curves,
        # The teacher's are among the phases', from all of its rollouts.
        "alarms": [each for each in curves["alarms"] if not each["code"].startswith("teacher_")],
        "phase_alarms": _phase_alarms(run, taught, validating, collecting),
        "stage": _stage(run),
        "validating": _progress(run, validating),
        "collecting": _progress(run, collecting),
        "teaching": _teaching(run, taught),
        "training_rollouts": run.queries.rollout_count() - others,
        "gains": {"warm": gains.get(WARM_START), "grpo": gains.get(GRPO)},
        "tuned_step": tuned and tuned.step,
        "export": _export(run),
        "gate": gate_summary(run),
        "measuring": measuring(run),
        "paused_seconds": run.record.get("paused_seconds", 0),
        "last_active": None if run.live else last_active(run.store, run.record),
    }


def _gain(gain: StageGain) -> Json:
    words = {"amount": gain.amount, "conclusion": gain.conclusion, "evidence": gain.evidence}
    return asdict(gain) | words


def _stage(run: Run) -> str:
    """The one that the run is in, or ended in. A validation belongs to the step before it."""
    if run.starting and not run.steps:
        return "base"
    if run.status == "validating":
        if not run.steps:
            return "base"
        return "warm" if run.steps[-1] is warm_started(run.steps) else "grpo"
    return "warm" if run.is_warming else "grpo"


def _phase_alarms(
    run: Run,
    taught: list[Trajectory],
    validating: list[Trajectory],
    collecting: list[Trajectory],
) -> list[Json]:
    """The newest phase first."""
    step = run.last_step
    state = "under way" if run.live else "never finished"
    return [
        *phase_alarms(
            f"Step {step + 1}, {state}",
            run.failed(collecting),
            {"split": "train", "step": step + 1},
        ),
        *phase_alarms(
            f"Validation after step {step}, {state}",
            run.failed(validating),
            {"split": "validation", "step": step},
        ),
        *validation_alarms(run),
        *phase_alarms("Teacher", run.failed(taught), {"split": "teacher"}),
    ]


def _progress(run: Run, attempts: Sequence[Trajectory]) -> Json:
    """How many places have a rollout that counts, and the failures on the way."""
    done = {
        (slot.group, slot.index)
        for each in attempts
        if (slot := each.rollout.slot) and _has_counted(run, each)
    }
    return {"done": len(done), **count_failures(run.failed(attempts))}


def _has_counted(run: Run, trajectory: Trajectory) -> bool:
    is_over = trajectory.rollout.ended_at is not None
    return is_over and run.blame(trajectory) in (None, Blame.MISS)


def _teaching(run: Run, attempts: list[Trajectory]) -> Json | None:
    """The teacher's tasks for the warm start and for GRPO, each by its last attempt."""
    if not attempts:
        return None
    stages: dict[str, dict[str, Trajectory]] = {"warm": {}, "grpo": {}}
    for each in attempts:
        if slot := each.rollout.slot:
            stages["grpo" if slot.step else "warm"][slot.task_id] = each
    tallies: Json = {"planned": run.record.get("teaching_tasks")}
    for stage, latest in stages.items():
        finished = [each for each in latest.values() if _has_counted(run, each)]
        failed = run.failed(latest.values())
        tallies[stage] = {
            "tasks": len(latest),
            "finished": len(finished),
            "passed": sum(bool(run.passed(each)) for each in finished),
            "lost": sum(each.blame is not Blame.MISS for each in failed),
        }
    return tallies


def _export(run: Run) -> Json | None:
    """What a plain `rftkit export` would take. None if the run's folder holds no checkpoint."""
    policy_step = run.best_policy_step
    if policy_step is None or not run.config:
        return None
    return {
        "step": sum(step.policy_step <= policy_step for step in run.steps),
        "policy_step": policy_step,
        "problem": why_useless(policy_step, run.record, run.steps, run.evals),
        "command": export_command(run.store.run_dir),
    }
