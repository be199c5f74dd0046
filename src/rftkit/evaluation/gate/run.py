"""Runs a gate: both models on the tasks that count, and then its report."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from rftkit.config.schema import Config
from rftkit.errors import RftError, RunError, UsageError
from rftkit.evaluation.cost import Bill, Money, PaidCall, Prices
from rftkit.evaluation.gate import cascades, gaps, slices
from rftkit.evaluation.gate.cascade_report import CascadeResult
from rftkit.evaluation.gate.evidence import Evidence, evidence_for, number_of_try, risk_of_try
from rftkit.evaluation.gate.noninferiority import ties_would_pass
from rftkit.evaluation.gate.obstacles import RETRY, cut_off, earned_nothing, open_to_losses
from rftkit.evaluation.gate.pairing import Paired, paired
from rftkit.evaluation.gate.report import (
    FORMAT,
    GateReport,
    Invocation,
    Side,
    TaskResult,
    prompt_of,
)
from rftkit.evaluation.gate.saved import save_report, saved_reports
from rftkit.evaluation.measuring import Backends, Measured
from rftkit.evaluation.setup import EvalOptions, Setup, set_up
from rftkit.rewards.success import ask_for_threshold
from rftkit.rollouts import agent_metrics
from rftkit.rollouts.backend_setup import backend_for
from rftkit.rollouts.failures import count_failures, explained
from rftkit.rollouts.outside import OutsideModel
from rftkit.rollouts.outside.deployed import deployed_at
from rftkit.rollouts.services import Agent
from rftkit.rollouts.usage import tokens_of
from rftkit.sdk.payload import CASCADE, PRODUCTION
from rftkit.tasks.splits import digest_of
from rftkit.transcripts.calls import is_kept

# The tasks that are lost may be just those that a model cannot finish.
_MOST_LOST = 0.05


async def gate(
    config: Config,
    run_dir: Path,
    step: str,
    production: OutsideModel,
    margin: float,
    *,
    cascade: bool = False,
    endpoint: str | None = None,
    prices: Prices | None = None,
    by: Sequence[str] = (),
    limit: int | None = None,
    fresh: bool = False,
    agent: Agent | None = None,
    backends: Backends = backend_for,
    invocation: Invocation | None = None,
) -> GateReport:
    """Run both models on the test tasks, or else the validation tasks, and save the report.

    The tuned model is the one at `endpoint`, if given. With `cascade`, production is behind it.
    """
    if not (math.isfinite(margin) and margin >= 0):
        raise UsageError("--gate is the reward that you can afford to lose, such as 0.05.")
    if cascade and production.name != PRODUCTION:
        raise UsageError("A cascade falls back on the agent's own provider. Leave out --model.")
    options = EvalOptions(limit, fresh, agent, backends)
    async with (
        set_up(config, run_dir, step, options) as setup,
        deployed_at(endpoint, config.eval_sampling) as deployed,
    ):
        assert setup.model is not None
        evidence = evidence_for(setup)
        report = _without_verdict(setup, evidence, production, margin)
        report = replace(
            report,
            endpoint=deployed.url if deployed else "",
            cascade=CascadeResult() if cascade else None,
            invocation=invocation,
        )
        measurer = setup.measurer(evidence.tasks, evidence.split, timed=True)
        if evidence.tasks:
            slices.check_columns(by, evidence.tasks)
            measurer.check(production)
            if cascade:
                report = await cascades.with_threshold(
                    report, setup, evidence, production, deployed
                )
        models = []
        pairs = None
        if not report.obstacles:
            confidence = report.cascade.confidence if report.cascade else None
            name = "cascade" if cascade else "tuned"
            tuned = await measurer.candidate(name, setup.model, deployed, confidence)
            theirs = await measurer.outside(production)
            models = [tuned, theirs]
            pairs = await paired(tuned, theirs, config, setup.judge(evidence.tasks))
            report = await _with_verdict(report, setup, evidence, tuned, theirs, pairs, by)
            report = cascades.with_routes(report, tuned, deployed)
            report = replace(report, money=_money(tuned, theirs, prices or Prices()))
        report = replace(report, made_at=time.time())
        try:
            attempts = [model.attempts for model in models]
            folder = await save_report(
                report, evidence.tasks, attempts, pairs, config.rules, run_dir
            )
            setup.progress.say(f"Saved the report in {folder}.")
        except (OSError, RftError) as error:
            setup.progress.warn(f"The report could not be saved in {run_dir}: {error}")
        return report


def _without_verdict(
    setup: Setup, evidence: Evidence, production: OutsideModel, margin: float
) -> GateReport:
    assert setup.model is not None
    warnings = list(setup.warnings)
    if not setup.model.policy_step:
        warnings.append("The checkpoint that was measured has had no training.")
    return GateReport(
        format=FORMAT,
        verdict="undecided",
        margin=margin,
        against=production.name,
        split=evidence.split,
        step=setup.model.step,
        policy_step=setup.model.policy_step,
        made_at=time.time(),
        left_out=dict(evidence.left_out),
        candidates=evidence.candidates,
        obstacles=[evidence.obstacle] if evidence.obstacle else [],
        warnings=warnings,
    )


async def _with_verdict(
    report: GateReport,
    setup: Setup,
    evidence: Evidence,
    tuned: Measured,
    production: Measured,
    pairs: Paired,
    by: Sequence[str],
) -> GateReport:
    tasks = evidence.tasks
    results = [TaskResult(n, prompt_of(tasks[n]), *means) for n, means in pairs.means.items()]
    if not results:
        failures = [*tuned.failures, *production.failures]
        raise RunError(explained("No task was finished by both models.", failures))
    counted = [*tuned.samples.values(), *production.samples.values()]
    report = replace(
        report,
        tasks=sorted(results, key=lambda each: each.tuned - each.production),
        production_id=production.key,
        rollouts_id=digest_of(sorted(each.rollout.id for each in counted)),
    )
    assert setup.run_dir is not None
    number = number_of_try(report, saved_reports(setup.run_dir).values())
    risk = risk_of_try(evidence, number)
    # Too few tasks to pass an equal model are a trial of the set-up, and use up no try.
    is_a_try = ties_would_pass(len(results), pairs.widest, report.margin, risk)
    next_risk = risk_of_try(evidence, number + is_a_try)
    decision, lost = pairs.decide(report.margin, risk, next_risk), len(tasks) - len(results)
    too_many_lost = lost > _MOST_LOST * len(tasks)
    obstacles = [
        *cut_off(production, setup.config),
        *earned_nothing(pairs),
        *cascades.server_faults(tuned),
    ]
    if too_many_lost and not obstacles:
        obstacles.append(f"{lost:,} more were lost to failures, which is too many. {RETRY}")
    elif not obstacles:
        obstacles += open_to_losses(pairs, tuned, production, decision.verdict, report.margin, risk)
    verdict = "undecided" if obstacles else decision.verdict
    columns = by or (slices.columns_of_kinds(tasks) if verdict == "fail" else ())
    successes = pairs.successes or (None, None)
    report = replace(
        report,
        verdict=verdict,
        difference=decision.difference,
        more_tasks=None if obstacles else decision.more_tasks,
        lost=lost,
        too_many_lost=too_many_lost,
        judged=pairs.judged,
        tuned=_side(tuned, fmean(each.tuned for each in results), successes[0]),
        production=_side(production, fmean(each.production for each in results), successes[1]),
        slices=[each for column in columns for each in slices.slices_by(column, tasks, pairs)],
        obstacles=obstacles,
        try_number=number,
        was_a_try=is_a_try and verdict != "pass" and not obstacles,
        warnings=[*report.warnings, *_doubts(production, pairs)],
    )
    if decision.difference.mean < -report.margin and not (report.cascade or obstacles):
        report = replace(report, cascade_hint=cascades.hint_for(tuned, pairs, report.margin, risk))
    if verdict != "fail":
        return report
    # The fit sets the checkpoint beside itself.
    if pairs.threshold is not None and not (report.cascade or report.endpoint):
        report = replace(report, fit=await gaps.fit_of(setup, tuned, pairs.threshold))
    return replace(report, advice=gaps.advice_for(report, setup.config.warm_start is not None))


def _doubts(production: Measured, pairs: Paired) -> Iterator[str]:
    if pairs.threshold is None and not pairs.judged:
        yield ask_for_threshold([pairs.best])
    if not any(each.turns for each in production.samples.values()):
        yield (
            "None of production's calls was recorded. If the agent hides a provider's error behind "
            "a low reward, that counts against production, so have it exit or raise instead."
        )


def _money(tuned: Measured, production: Measured, prices: Prices) -> Money:
    def bill(model: Measured) -> Bill:
        total = Bill(prices)
        for trajectory in model.samples.values():
            paid = [
                PaidCall(turn.request["model"], turn.response["model"], turn.response.get("usage"))
                for turn in trajectory.turns
                if not is_kept(turn.response)
            ]
            total.add(paid if trajectory.turns else None)
        return total

    is_cascade = any(each.answered_by == CASCADE for each in tuned.samples.values())
    return Money.of(bill(production), bill(tuned) if is_cascade else None, prices)


def _side(model: Measured, reward: float, success: float | None) -> Side:
    trajectories = list(model.samples.values())
    counts, means = count_failures(model.failures), agent_metrics.averaged(trajectories)
    tokens = {
        kind: None if total is None else total / len(trajectories)
        for kind, total in tokens_of(trajectories).items()
    }
    return Side(
        source=model.source,
        reward=reward,
        success=success,
        prompt_tokens=tokens["prompt_tokens"],
        completion_tokens=tokens["completion_tokens"],
        median_seconds=float(np.median(model.seconds)) if model.seconds else None,
        p95_seconds=float(np.percentile(model.seconds, 95)) if model.seconds else None,
        metrics=agent_metrics.own(means.values),
        misses=counts["misses"],
        environment_failures=counts["environment_failures"],
        timed_rollouts=len(model.seconds),
        metric_rollouts=means.rollouts,
    )
