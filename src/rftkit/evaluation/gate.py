"""The gate: may the tuned model replace the one in production?"""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from rftkit.backends import Backend
from rftkit.config.schema import Config
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.gate_reports import GateReport, Side, Slice, TaskResult, save_report
from rftkit.evaluation.noninferiority import decide
from rftkit.evaluation.sampler import Sampled, prepared
from rftkit.evaluation.scorecard import task_means
from rftkit.evaluation.scoring import floor_of, needs_judge, outcomes_of
from rftkit.evaluation.validation import wins
from rftkit.records import Task
from rftkit.rewards.judge.judge import Judge
from rftkit.rollouts import agent_metrics
from rftkit.rollouts.backend_setup import backend_for
from rftkit.rollouts.failures import count_failures, explained
from rftkit.rollouts.outside import OutsideModel
from rftkit.rollouts.services import Agent

# The tasks that are lost may be just those that a model cannot finish.
_MOST_LOST = 0.05
_MOST_SLICES = 50
_PROMPT_CHARS = 280
_SAME_TASKS = (
    "The best checkpoint was chosen on these very tasks, which flatters it. Set tasks.test to a "
    "file of other tasks."
)


async def gate(
    config: Config,
    run_dir: Path,
    step: str,
    production: OutsideModel,
    margin: float,
    *,
    by: Sequence[str] = (),
    limit: int | None = None,
    agent: Agent | None = None,
    backends: Callable[[Config, Path], Backend] = backend_for,
) -> GateReport:
    """Run both models on the test tasks, or else the validation tasks, and save the report."""
    if not (math.isfinite(margin) and margin >= 0):
        raise UsageError("--gate is the reward that you can afford to lose, such as 0.05.")
    split = "test" if config.tasks.test else "validation"
    async with prepared(config, run_dir, step, split, limit, agent, backends) as (sampler, model):
        assert model is not None
        _check_columns(by, sampler.tasks)
        tuned, theirs = await sampler.run_checkpoint(config, "tuned", run_dir, model, production)
        means, successes, widest = await _measured(tuned, theirs, config, sampler.judge(config))
        results = [
            TaskResult(
                n, _text(task.row.get("prompt", task.id))[:_PROMPT_CHARS], *(m[n] for m in means)
            )
            for n, task in enumerate(sampler.tasks)
            if all(n in each for each in means)
        ]
        if not results:
            failures = [*tuned.failures, *theirs.failures]
            raise RunError(explained("No task was finished by both models.", failures))
        judged = successes[0] is None
        differences = [(r.tuned - r.production) / (2 if judged else 1) for r in results]
        decision, lost = decide(differences, widest, margin), len(sampler.tasks) - len(results)
        too_many_lost = lost > _MOST_LOST * len(sampler.tasks)
        was_chosen = split == "validation" and step == "best" and len(model.evals) > 1
        report = GateReport(
            verdict="undecided" if too_many_lost else decision.verdict,
            margin=margin,
            difference=decision.difference,
            more_tasks=None if too_many_lost else decision.more_tasks,
            lost=lost,
            too_many_lost=too_many_lost,
            judged=judged,
            split=split,
            step=model.step,
            policy_step=model.policy_step,
            made_at=time.time(),
            tuned=_side(tuned, fmean(r.tuned for r in results), successes[0]),
            production=_side(theirs, fmean(r.production for r in results), successes[1]),
            slices=[each for column in by for each in _slices(column, sampler.tasks, results)],
            tasks=sorted(results, key=lambda r: r.tuned - r.production),
            warnings=[*sampler.warnings, *[_SAME_TASKS] * was_chosen],
        )
        try:
            folder = save_report(report, sampler.scratch / "tuned", run_dir)
            sampler.progress.say(f"Saved the report in {folder}.")
        except OSError as error:
            sampler.progress.warn(f"The report could not be saved in {run_dir}: {error.strerror}.")
        return report


async def _measured(
    tuned: Sampled, production: Sampled, config: Config, judge: Judge | None
) -> tuple[list[dict[int, float]], list[float | None], float]:
    """Each model's mean reward by task, its success rate, and the widest possible difference."""
    rules, threshold = config.rules, config.eval.success_threshold
    everything = [*tuned.samples.values(), *production.samples.values()]
    if all(map(rules.failure, production.samples.values())):
        # Anything would pass against it.
        raise RunError(
            explained(f"No rollout of {production.source} finished.", production.failures)
        )
    if judge and needs_judge(everything, rules):
        won = task_means((await wins(tuned.samples, production.samples, judge, rules))[0])
        return [won, {task: 1 - share for task, share in won.items()}], [None, None], 0.5
    floor = floor_of(everything, rules)
    outcomes = [outcomes_of(each.samples, floor, rules, threshold) for each in (tuned, production)]
    # A miss and a success are both possible, whether or not these tasks drew one.
    rewards = [floor, threshold, *(each.reward for side in outcomes for each in side.values())]
    return (
        [task_means({place: each.reward for place, each in side.items()}) for side in outcomes],
        [fmean([each.passed for each in side.values()] or [0]) for side in outcomes],
        max(rewards) - min(rewards),
    )


def _side(model: Sampled, reward: float, success: float | None) -> Side:
    trajectories = list(model.samples.values())
    seconds = [(t.rollout.ended_at or 0) - t.rollout.started_at for t in trajectories]
    counts = count_failures(model.failures, 0)

    def tokens(kind: str) -> float:
        return fmean(sum(turn.response["usage"][kind] for turn in t.turns) for t in trajectories)

    return Side(
        source=model.source,
        reward=reward,
        success=success,
        prompt_tokens=tokens("prompt_tokens"),
        completion_tokens=tokens("completion_tokens"),
        median_seconds=float(np.median(seconds)),
        p95_seconds=float(np.percentile(seconds, 95)),
        metrics=agent_metrics.own(agent_metrics.averaged(trajectories)),
        misses=counts["misses"],
        environment_failures=counts["environment_failures"],
    )


def _check_columns(columns: Sequence[str], tasks: Sequence[Task]) -> None:
    for column in columns:
        if not any(column in task.row for task in tasks):
            names = ", ".join(list(tasks[0].row)[:20])
            raise UsageError(f"--by {column}: the tasks have no such column, only {names}.")
        if (count := len({_text(task.row.get(column)) for task in tasks})) > _MOST_SLICES:
            raise UsageError(
                f"--by {column} would make {count:,} slices, and the most is {_MOST_SLICES}. "
                "Choose a column that sorts the tasks into kinds."
            )


def _slices(column: str, tasks: Sequence[Task], results: list[TaskResult]) -> list[Slice]:
    grouped = defaultdict(list)
    for result in results:
        grouped[_text(tasks[result.number].row.get(column))].append(result)
    return [
        Slice(column, value, len(rs), fmean(r.tuned for r in rs), fmean(r.production for r in rs))
        for value, rs in sorted(grouped.items())
    ]


def _text(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
