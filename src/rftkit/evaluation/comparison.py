"""`rftkit eval`: the base model beside a run's stages, and beside an outside model."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from rftkit.config.schema import Config
from rftkit.errors import RunError, UsageError
from rftkit.evaluation import stages
from rftkit.evaluation.checkpoint_snapshot import checkpoint_snapshot
from rftkit.evaluation.measuring import Backends, Measured, Measurer
from rftkit.evaluation.scorecard import Score, Scorecard, by_reward
from rftkit.evaluation.scoring import (
    Outcome,
    Place,
    comparing,
    floor_of,
    needs_judge,
    outcomes_of,
    rewards_of,
    task_means,
)
from rftkit.evaluation.setup import EvalOptions, Setup, set_up
from rftkit.evaluation.stages import Stage, StageGain
from rftkit.evaluation.statistics import rate_of
from rftkit.evaluation.unseen_tasks import TRAINED, unseen
from rftkit.evaluation.validation import Wins, wins
from rftkit.rewards.judge.judge import Judge
from rftkit.rewards.success import doubt_about_success, threshold_for
from rftkit.rollouts import agent_metrics
from rftkit.rollouts.backend_setup import backend_for
from rftkit.rollouts.failures import count_failures, explained
from rftkit.rollouts.outside import OutsideModel
from rftkit.rollouts.outside.deployed import deployed_at
from rftkit.rollouts.services import Agent
from rftkit.store import Store
from rftkit.store.run_status import warm_started


async def evaluate(
    config: Config,
    run_dir: Path | None,
    step: str = "best",
    *,
    outside: OutsideModel | None = None,
    endpoint: str | None = None,
    limit: int | None = None,
    fresh: bool = False,
    agent: Agent | None = None,
    backends: Backends = backend_for,
) -> Scorecard:
    """Measure the base model, a checkpoint of the run if one is named, and `outside` if given.

    An `endpoint` takes the checkpoint's place.
    """
    options = EvalOptions(limit, fresh, agent, backends)
    async with (
        set_up(config, run_dir, step, options) as setup,
        deployed_at(endpoint, config.eval_sampling) as deployed,
    ):
        tasks = setup.tasks.validation[: setup.options.limit]
        if not tasks:
            raise UsageError(
                "There are no validation tasks to measure on. Set tasks.validation to a file of "
                "tasks that the model was not trained on."
            )
        sorted_out = unseen(tasks, setup.tasks, setup.history)
        if run_dir and (trained := sorted_out.left_out[TRAINED]):
            setup.progress.warn(
                f"{trained:,} of these {len(tasks):,} tasks were trained on, so the tuned model "
                "will look better than it is."
            )
        measurer = setup.measurer(tasks, "validation")
        if outside:
            measurer.check(outside)
        base = await measurer.base()
        made_choices = bool(sorted_out.validated) or not sorted_out.tasks
        staged = [] if deployed else await _stages(setup, measurer, made_choices)
        models = [base, *(measured for _, measured in staged)]
        if deployed:
            models.append(await measurer.deployed("tuned", deployed))
        if outside:
            models.append(await measurer.outside(outside))
        scorer = _Scorer(models, config, setup.judge(tasks))
        if doubt := doubt_about_success(config.eval.success_threshold, scorer.rewards):
            setup.progress.warn(doubt)
        scores = [await scorer.score(each) for each in models]
        gains = [
            await scorer.gain(stage, after, before)
            for (stage, _), (before, after) in zip(staged, pairwise(models), strict=False)
        ]
        sampling = config.eval.samples, config.eval.temperature
        return Scorecard(len(tasks), *sampling, scores, [gain for gain in gains if gain])


async def _stages(
    setup: Setup, measurer: Measurer, made_choices: bool
) -> list[tuple[Stage, Measured]]:
    """The checkpoint, after the warm start that it went on from if there was one."""
    model, run_dir = setup.model, setup.run_dir
    if model is None or run_dir is None:
        return []
    warm = warm_started(model.steps)
    is_warm = warm and warm.policy_step == model.policy_step
    with Store.read(run_dir) as store:
        evals = store.evals()
    *earlier, last = stages.in_order(
        evals, warm.step if warm else None, None if is_warm else model.step
    )
    staged = []
    for stage in earlier:
        with checkpoint_snapshot(run_dir, str(stage.step), setup.scratch) as first:
            staged.append((stage, await measurer.checkpoint("warm-started", first)))
    if not made_choices:
        last = replace(last, candidates=1)
    return [*staged, (last, await measurer.checkpoint("tuned", model))]


class _Scorer:
    """Scores models by the agent's rewards, or else by a judge. The first is the base."""

    def __init__(self, models: list[Measured], config: Config, judge: Judge | None) -> None:
        self._base, self._config = models[0], config
        self._rules = comparing(config.rules)
        everything = [trajectory for each in models for trajectory in each.samples.values()]
        if all(map(self._rules.failure, everything)):
            raise RunError(explained("No rollout of any model finished.", self._base.failures))
        self._judge = judge if needs_judge(everything, self._rules) else None
        self._floor = floor_of(everything, self._rules)
        self.rewards = rewards_of(everything, self._rules)
        self.threshold = threshold_for(config.eval.success_threshold, self.rewards)
        self._wins: dict[tuple[str, str], Wins] = {}

    async def score(self, model: Measured) -> Score:
        found, counted, unscored = {}, len(model.samples), 0
        if self._judge is None:
            ours = self._outcomes(model)
            theirs = None if model is self._base else self._outcomes(self._base)
            found, counted = by_reward(ours, theirs, self._config.eval.samples), len(ours)
        elif model is not self._base:
            won, unscored, _ = await self._won(model, self._base, self._judge)
            found, counted = {"win_rate": rate_of(list(task_means(won).values()))}, len(won)
        found |= count_failures(model.failures, unscored)
        means = agent_metrics.averaged(model.samples.values())
        found["metrics"] = agent_metrics.own(means.values)
        found["metric_rollouts"] = means.rollouts
        return Score(model.name, model.source, counted, **found)

    async def gain(self, stage: Stage, after: Measured, before: Measured) -> StageGain | None:
        if self._judge is None:
            return stages.by_rewards(stage, self._outcomes(after), self._outcomes(before))
        won = (await self._won(after, before, self._judge)).shares
        return stages.by_wins(stage, list(task_means(won).values()))

    def _outcomes(self, model: Measured) -> dict[Place, Outcome]:
        return outcomes_of(model.samples, self._floor, self._rules, self.threshold)

    async def _won(self, ours: Measured, theirs: Measured, judge: Judge) -> Wins:
        pair = ours.name, theirs.name
        if pair not in self._wins:
            self._wins[pair] = await wins(ours.samples, theirs.samples, judge, self._rules)
        return self._wins[pair]
