"""The one-line descriptions of a step, a validation and a teacher's work."""

import math

from rftkit.records import Eval, Json, Step
from rftkit.rollouts import agent_metrics
from rftkit.rollouts.failures import describe_counts, other_failures


def describe_step(step: Step) -> str:
    if step.supervised:
        return _warm_start_line(step)
    if step.went_back_to is not None:
        return (
            f"Validation has clearly fallen, so the run goes back to the weights after step "
            f"{step.went_back_to}, and on with smaller updates."
        )
    outcomes = list(step.groups.values())
    groups = ", ".join(
        f"{outcomes.count(o)} {o}" for o in ("trained", "flat", "failed") if o in outcomes
    )
    return (
        f"reward {describe_reward(step.reward_mean)}  groups: {groups}{_lessons(step)}"
        f"{_moved(step)}  {step.trained_tokens} tokens  {step.seconds:.1f} s"
        f"{_metrics(step)}{_failures(step)}"
        + (f"  ({late:g} late calls refused)" if (late := step.metrics.get("late_calls")) else "")
    )


def _warm_start_line(step: Step) -> str:
    found = {name.removeprefix("supervised_"): value for name, value in step.metrics.items()}
    parts = ["warm start", f"loss {describe_reward(found.get('loss'))}"]
    if "held_out_loss" in found:
        parts.append(f"held out {found['held_out_loss']:.3f}")
    if "epochs" in found:
        parts.append(f"epoch {found['epochs']:.1f}")
    parts += [f"{step.trained_tokens} tokens", f"{step.seconds:.1f} s"]
    if left := found.get("seconds_left"):
        how_sure = "at least" if "held_out_loss" in found else "about"
        parts.append(f"({how_sure} {math.ceil(left / 60):,} min to go)")
    return "  ".join(parts)


def _lessons(step: Step) -> str:
    lessons = step.metrics.get("lessons")
    return f", {lessons:g} taught" if lessons else ""


def _moved(step: Step) -> str:
    if "movement" not in step.metrics:
        return ""
    kept = step.metrics.get("kept", 1)
    if not kept:
        return "  moved too far, undone"
    return f"  moved {step.metrics['movement']:.3f}" + (" after shrinking" if kept < 1 else "")


def validation_line(evaluation: Eval) -> str:
    stage = " (warm start)" * evaluation.warm_started
    return f"validation after step {evaluation.step}{stage}: {describe_eval(evaluation)}"


def describe_eval(evaluation: Eval, with_metrics: bool = True) -> str:
    if (win_rate := evaluation.metrics.get("win_rate")) is not None:
        result = f"wins {win_rate:.1%} against the base model"
    elif evaluation.pass_at_1 is not None:
        result = (
            f"reward {describe_reward(evaluation.reward_mean)}, success {evaluation.pass_at_1:.1%}"
        )
    elif evaluation.reward_mean is not None:
        result = f"reward {describe_reward(evaluation.reward_mean)}"
    else:
        result = "no score"
    metrics = _metrics(evaluation) if with_metrics else ""
    count = str(evaluation.tasks)
    if evaluation.lost:
        count = f"{evaluation.tasks - evaluation.lost} of {count}"
    return f"{result} on {count} validation tasks{metrics}{_failures(evaluation)}"


def describe_teacher(record: Json) -> str:
    """Lost tasks are left out of the share, or an outage would read as a weak teacher."""
    lost = record.get("lost", 0)
    finished = record["tasks"] - lost
    passed = f"{record['model']} passed {record['passed']:,} of {finished:,} tasks"
    if finished:
        passed += f" ({record['passed'] / finished:.1%})"
    if lost:
        passed += f" and lost {lost:,} more to failures that were not its own"
    if record["prompt_tokens"] is None:
        return f"{passed}, and did not report its tokens"
    return (
        f"{passed}, with {record['prompt_tokens']:,} prompt and "
        f"{record['completion_tokens']:,} completion tokens"
    )


def describe_reward(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def _metrics(record: Step | Eval) -> str:
    text = agent_metrics.described(record.metrics, record.metric_rollouts)
    return f"  [{text}]" if text else ""


def _failures(record: Step | Eval) -> str:
    misses, environment = record.misses, record.environment_failures
    rest = other_failures(record.failures, misses, environment)
    kinds = {"misses": misses, "environment failures": environment, "failed": rest}
    return "".join(
        f"  ({kind}: {describe_counts(counts)})" for kind, counts in kinds.items() if counts
    )
