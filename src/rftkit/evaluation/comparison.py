"""Compares the base model with a checkpoint or a baseline model."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from rftkit.backends import Backend
from rftkit.config.schema import Config
from rftkit.errors import RunError
from rftkit.evaluation.checkpoint_snapshot import checkpoint_snapshot
from rftkit.evaluation.sampler import Sampled, prepared, with_train
from rftkit.evaluation.scorecard import Score, Scorecard, by_reward, task_means
from rftkit.evaluation.scoring import floor_of, needs_judge, outcomes_of
from rftkit.evaluation.statistics import rate_of
from rftkit.evaluation.validation import wins
from rftkit.rewards.judge.judge import Judge
from rftkit.rollouts import agent_metrics
from rftkit.rollouts.backend_setup import backend_for
from rftkit.rollouts.failures import count_failures, explained
from rftkit.rollouts.services import Agent
from rftkit.store.run_status import warm_started

if TYPE_CHECKING:
    from rftkit.rollouts.outside import OutsideModel


async def evaluate(
    config: Config,
    run_dir: Path | None,
    step: str = "best",
    *,
    baseline: "OutsideModel | None" = None,
    limit: int | None = None,
    agent: Agent | None = None,
    backends: Callable[[Config, Path], Backend] = backend_for,
) -> Scorecard:
    """Measure the base model, a checkpoint of the run if one is named, and the baseline if any."""
    async with prepared(config, run_dir, step, "validation", limit, agent, backends) as ready:
        sampler, model = ready
        plain = with_train(config, init_adapter=None)
        models = await sampler.run(plain, "base", config.model, baseline)
        if model and run_dir:
            models[1:1] = await sampler.run_checkpoint(config, "tuned", run_dir, model)
            warm = warm_started(model.steps)
            if warm and warm.policy_step < model.policy_step:
                with checkpoint_snapshot(run_dir, str(warm.step)) as first:
                    models[1:1] = await sampler.run_checkpoint(
                        config, "warm-started", run_dir, first
                    )
        scores = await _scores(models, config, sampler.judge(config))
        return Scorecard(len(sampler.tasks), config.eval.samples, config.eval.temperature, scores)


async def _scores(models: list[Sampled], config: Config, judge: Judge | None) -> list[Score]:
    base, rules, scores = models[0], config.rules, []
    everything = [trajectory for each in models for trajectory in each.samples.values()]
    if all(map(rules.failure, everything)):
        raise RunError(explained("No rollout of any model finished.", base.failures))
    judge = judge if needs_judge(everything, rules) else None
    floor, threshold = floor_of(everything, rules), config.eval.success_threshold
    for each in models:
        found, counted, unscored = {}, len(each.samples), 0
        if judge is None:
            ours = outcomes_of(each.samples, floor, rules, threshold)
            theirs = None if each is base else outcomes_of(base.samples, floor, rules, threshold)
            found, counted = by_reward(ours, theirs, config.eval.samples), len(ours)
        elif each is not base:
            won, unscored = await wins(each.samples, base.samples, judge, rules)
            found, counted = {"win_rate": rate_of(list(task_means(won).values()))}, len(won)
        found |= count_failures(each.failures, unscored)
        found["metrics"] = agent_metrics.own(agent_metrics.averaged(each.samples.values()))
        scores.append(Score(each.name, each.source, counted, **found))
    return scores
