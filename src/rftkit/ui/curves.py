"""A run as a whole: its line in the list of runs, its steps and its curves."""

from collections import Counter

import msgspec

from rftkit.records import Json, Step
from rftkit.rollouts.failures import count_failures
from rftkit.store.run_status import best_of, lost_many
from rftkit.ui.alarms import alarms, unfinished_step
from rftkit.ui.interruptions import interrupted_by_step, with_interrupted
from rftkit.ui.runs import Count, Run

_SPARK_POINTS = 60
_STEPS_A_PAGE = 100


def list_entry(run: Run) -> Json:
    heading, evals = run.heading(), run.evals
    return {
        **heading,
        "started_at": run.record.get("started_at"),
        "rewards": run.queries.rewards_every(heading["steps"] // _SPARK_POINTS + 1),
        "before": evals[0] if evals else None,
        "latest": evals[-1] if evals else None,
        "best": best_of(evals),
        "alarming_steps": run.queries.steps_with_alarms(),
    }


def curves_page(run: Run) -> Json:
    sizes, evals = run.queries.validation_sizes(), []
    for each in run.evals:
        rollouts, seconds = sizes.get(each.step, (0, None))
        more = {"rollouts": rollouts, "seconds": seconds, "is_unfit": lost_many(each, run.evals)}
        evals.append(msgspec.to_builtins(each) | more)
    under_way = unfinished_step(run, run.last_step + 1)
    return {
        "steps": _summaries(run, run.steps),
        "unfinished": count_failures(run.failed(under_way)),
        "evals": evals,
        "best": best_of(run.evals),
        "alarms": alarms(run.steps),
        "config": _flat(run.config),
    }


def steps_page(run: Run, page: Count = 0) -> Json:
    """The newest first."""
    shown = run.steps[::-1][page * _STEPS_A_PAGE :][:_STEPS_A_PAGE]
    return {"steps": _summaries(run, shown), "pages": -(-len(run.steps) // _STEPS_A_PAGE)}


def _summaries(run: Run, steps: list[Step]) -> list[Json]:
    interrupted = interrupted_by_step(run, "train")
    return [step_summary(with_interrupted(step, interrupted)) for step in steps]


def step_summary(step: Step) -> Json:
    return {
        "step": step.step,
        "policy_step": step.policy_step,
        "reward_mean": step.reward_mean,
        "seconds": step.seconds,
        "trained_tokens": step.trained_tokens,
        "groups": dict(Counter(step.groups.values())),
        "failures": step.failures,
        "misses": step.misses,
        "environment_failures": step.environment_failures,
        "metrics": step.metrics,
        "warnings": len(step.alarms),
        "supervised": step.supervised,
        "went_back_to": step.went_back_to,
    }


def _flat(table: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat
