"""The training loop."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial

from rftkit.backends import Checkpoints, Update
from rftkit.backends.protocol import steerable
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import RunError
from rftkit.evaluation.validation import Validator, conditions_of, earned_nothing
from rftkit.records import Alarm, Blame, Eval, Lesson, Step, Task
from rftkit.rewards.success import doubt_about_success
from rftkit.rollouts.describe import describe_step, validation_line
from rftkit.rollouts.failures import failure_alarms
from rftkit.rollouts.reuse import discard_misses
from rftkit.rollouts.services import Services
from rftkit.store import Store
from rftkit.store.run_status import best_kept, lost_many, warm_started
from rftkit.tasks import TaskSet
from rftkit.training.batch import Batch
from rftkit.training.collector import Collector
from rftkit.training.diagnostics.alarms import new_alarms
from rftkit.training.diagnostics.health import Health
from rftkit.training.mirror.sync import Mirror
from rftkit.training.reporting.repeats import unrepeated
from rftkit.training.reporting.trackers import Trackers
from rftkit.training.rounds import Rounds
from rftkit.training.schedule import Schedule
from rftkit.training.status import Totals, set_status
from rftkit.training.steering import Steering
from rftkit.training.stopping import reason_to_stop
from rftkit.training.teacher.lessons import Help, Tutor
from rftkit.training.teacher.teacher import Teacher
from rftkit.training.warm_start import WarmStart

# Fewer failed groups in a row than this could be bad rows, which must not end a run.
_OUTAGE_GROUPS = 4


class Loop:
    """Takes steps until the schedule ends, validating and pruning checkpoints between them."""

    def __init__(
        self,
        config: Config,
        tasks: TaskSet,
        validation: list[Task],
        store: Store,
        services: Services,
        progress: Progress,
        mirror: Mirror | None,
        warm_start: WarmStart | None,
        agent_identity: str,
    ) -> None:
        self._warm_start = warm_start
        self._teacher = Teacher.of(config, store, services, progress)
        self._tutor = None
        if config.warm_start and services.backend.capabilities.is_steerable:
            self._tutor = Tutor(config, tasks, store, services, progress, self._teacher)
        self._config, self._store, self._progress, self._mirror = config, store, progress, mirror
        self._services, self._backend, self._policy = services, services.backend, services.policy
        self._steps, self._totals = store.steps(), Totals(store, services)
        self._metrics = Trackers(config, store, progress.warn)
        self._schedule = Schedule(tasks.train, config.train)
        self._steering = Steering(config, services.backend, services.width)
        consumed = [group for step in self._steps for group in step.groups]
        self._groups_done = sum(map(self._schedule.includes, consumed))
        self._asked_when_above: set[bool] = set()
        self._failed_in_a_row = self._late_calls = 0
        self._has_earned = any(step.reward_mean is not None for step in self._steps)
        self._outage_groups = min(_OUTAGE_GROUPS, len(tasks.train))
        executor, judge, tick = services.executor, services.judge, progress.rollout_done
        self._collector = Collector(config, self._schedule, executor, store, judge, consumed, tick)
        same = conditions_of(config, agent_identity)
        self._validator = Validator(config, validation, executor, store, judge, tick, same)

    async def run(self) -> None:
        async with self._metrics.sending():
            await self._run_steps()

    async def _run_steps(self) -> None:
        try:
            await self._review_validations()
            if self._warm_start:
                await self._take_supervised_steps(self._warm_start)
            if last := warm_started(self._steps):
                await self._backend.set_reference(last.policy_step)
            while True:
                done = len(self._steps)
                left = self._schedule.steps_left(len(self._grpo_steps), self._groups_done)
                self._progress.steps(done, done + left)
                # Only now that the last step is on disk may rollouts use its weights.
                self._collector.step, self._collector.policy = done + 1, self._policy
                if self._is_validation_due(left) and self._lacks_validation(done):
                    await self._validate(done)
                if left and (reason := self._reason_to_stop()):
                    self._progress.say(reason)
                    await self._store.set_run(stop_reason=reason)
                    left = 0
                await self._keep_checkpoints(last=not left)
                if not left:
                    return
                if best := self._steering.place_to_go_back_to(self._store, done):
                    await self._go_back(best, done + 1, later_steps=left)
                else:
                    await self._step(done + 1, later_steps=left - 1)
        finally:
            await self._collector.close()
            with suppress(RunError):  # a full disk must not hide the first error
                await self._store.set_run(totals=self._totals.now())

    @property
    def _grpo_steps(self) -> list[Step]:
        return [step for step in self._steps if step.is_grpo]

    def _is_validation_due(self, steps_left: int) -> bool:
        has_just_gone_back = bool(self._steps) and self._steps[-1].went_back_to is not None
        is_its_turn = len(self._grpo_steps) % self._config.eval.every == 0
        return not steps_left or (is_its_turn and not has_just_gone_back)

    def _reason_to_stop(self) -> str | None:
        evals, rewards_seen = self._store.evals(), self._validator.rewards_seen
        return reason_to_stop(self._config.train, self._steps, evals, rewards_seen)

    async def _take_supervised_steps(self, warm_start: WarmStart) -> None:
        await self._backend.turn_problems([])  # one that can take none says so before any work
        if not self._steps and self._lacks_validation(0):
            await self._validate(0)
        await self._keep_checkpoints(last=False)
        grpo_steps = self._schedule.steps_left(0, 0)
        warm_steps = await warm_start.gather(self._services, self._teacher)
        self._progress.steps(len(self._steps), warm_steps + grpo_steps)
        async for step, policy, left in warm_start.steps(self._services):
            await self._record(step, Batch([]), left + grpo_steps)
            self._policy = policy
            self._progress.steps(step.step, step.step + left + grpo_steps)
            await self._keep_checkpoints(last=False)

    async def _step(self, number: int, later_steps: int) -> None:
        """One step of GRPO."""
        started = time.perf_counter()
        batch = await self._collect_and_score(later_steps)
        await self._stop_on_outage(batch, later_steps)
        help_ = await self._tutor.help(batch.groups, number) if self._tutor else Help()
        collected = time.perf_counter()
        update = await self._update(batch, help_.lessons, later_steps)
        step = self._step_of(number, batch, help_, update, started, collected)
        await self._record(step, batch, later_steps)
        self._policy = update.policy

    async def _go_back(self, best: Eval, number: int, later_steps: int) -> None:
        started = time.perf_counter()
        policy = await steerable(self._backend).go_back(best.policy_step)
        step = Step(
            step=number,
            policy_step=policy.step,
            reward_mean=None,
            seconds=time.perf_counter() - started,
            trained_tokens=0,
            groups={},
            rules=asdict(self._config.rules),
            went_back_to=best.step,
        )
        await self._record(step, Batch([]), later_steps)
        self._policy = policy

    async def _collect_and_score(self, later_steps: int) -> Batch:
        """This step's groups. Each is scored as it finishes, so a judge works beside the rest."""
        groups = self._config.train.groups_per_step
        await self._enter("collecting", groups * self._config.train.group_size)
        return await self._collector.take(groups, later_steps, partial(self._enter, "scoring"))

    async def _stop_on_outage(self, batch: Batch, later_steps: int) -> None:
        """Ends a run whose agent earns nothing, before the step is recorded, so it is redone."""
        if batch.has_earned:
            self._failed_in_a_row, self._has_earned = 0, True
            return
        self._failed_in_a_row += len(batch.groups)
        unscored = any(group.unscored for group in batch.groups)
        never_worked = not (later_steps or self._has_earned)
        if unscored or never_worked or self._failed_in_a_row >= self._outage_groups:
            if not unscored:
                await discard_misses(self._store)
            reasons = "\n".join(map(str, self._rollout_alarms(batch)))
            raise RunError(
                f"No rollout of this step earned a reward, so the run has stopped.\n{reasons}\n"
                "Once that is mended, run the same command to go on."
            )

    async def _update(self, batch: Batch, lessons: list[Lesson], later_steps: int) -> Update:
        """Trains on the batch and the lessons, unless they have nothing to teach."""
        evidence = sum(group.outcome == "trained" for group in batch.groups) + len(lessons)
        if not evidence:
            return Update(self._policy, trained_tokens=0, metrics={})
        await self._enter("training")
        groups = batch.comparisons
        return await self._steering.update(groups, lessons, evidence, self._steps, later_steps)

    async def _record(self, step: Step, batch: Batch, later_steps: int) -> None:
        await self._store.add_step(step, batch.credits)
        self._steps.append(step)
        self._groups_done += len(batch.groups)
        self._metrics.add(step)
        self._progress.say(f"step {step.step}/{step.step + later_steps}  {describe_step(step)}")
        for alarm in unrepeated(step, self._steps[:-1]):
            self._progress.warn(str(alarm))

    def _step_of(
        self,
        number: int,
        batch: Batch,
        help_: Help,
        update: Update,
        started: float,
        collected: float,
    ) -> Step:
        late, self._late_calls = self._late_calls, self._services.runtime.late_calls
        ended = time.perf_counter()
        metrics = {
            "collect_seconds": collected - started,
            "train_seconds": ended - collected,
            "late_calls": self._late_calls - late,
        }
        means = batch.metric_means()
        health = Health(batch, update, self._grpo_steps, self._config, len(help_.lessons))
        return Step(
            step=number,
            policy_step=update.policy.step,
            reward_mean=Rounds(self._config).reward_mean(batch),
            seconds=ended - started,
            trained_tokens=update.trained_tokens,
            groups={group.number: group.outcome for group in batch.groups},
            metrics=metrics | means.values | health.metrics | help_.metrics | update.metrics,
            alarms=self._rollout_alarms(batch) + help_.alarms + new_alarms(health),
            rules=asdict(self._config.rules),
            metric_rollouts=means.rollouts,
            **batch.failure_counts(),
        )

    def _rollout_alarms(self, batch: Batch) -> list[Alarm]:
        judge = self._services.judge
        return [
            *failure_alarms(batch.failures),
            *(judge.take_alarms() if judge else ()),
            *self._services.take_alarms(),
        ]

    async def _review_validations(self) -> None:
        """Brings earlier validations up to date: the rules or the agent may have changed."""
        await self._validator.rank_again()
        await self._validator.count_successes_again()
        evals = self._store.evals()
        for each in evals:
            is_void = earned_nothing(each) or lost_many(each, evals)
            if each.policy_step == self._policy.step and is_void:
                await self._validate(each.step)

    def _lacks_validation(self, step: int) -> bool:
        return bool(self._validator.tasks) and all(e.step != step for e in self._store.evals())

    async def _validate(self, step: int) -> None:
        await self._enter("validating", len(self._validator.tasks) * self._config.eval.samples)
        evaluation, failed = await self._validator.validate(step, self._policy)
        if (last := warm_started(self._steps)) and last.step == step:
            evaluation = replace(evaluation, warm_started=True)
        await self._store.add_eval(evaluation)
        self._metrics.add(evaluation)
        self._progress.say(validation_line(evaluation))
        given = self._config.eval.success_threshold
        doubt = doubt_about_success(given, self._validator.rewards_seen())
        # Once while rewards stay under 1, and once more if they go above it.
        is_above = evaluation.pass_at_1 is None
        if doubt and is_above not in self._asked_when_above:
            self._asked_when_above.add(is_above)
            self._progress.warn(doubt)
        if earned_nothing(evaluation):
            self._progress.warn(
                "Every validation rollout missed. If the fault is the agent's or the validation "
                "tasks', stop now and mend it."
            )
        if lost_many(evaluation, self._store.evals()):
            self._progress.warn(
                f"This validation lost {evaluation.lost:,} of its {evaluation.tasks:,} tasks, so "
                "its checkpoint cannot become `best`."
            )
        # Later misses are the model's ordinary failures, but the first may be a mistake.
        if step and not earned_nothing(evaluation):
            failed = [each for each in failed if each.blame is not Blame.MISS]
        for alarm in failure_alarms(failed):
            self._progress.warn(str(alarm))

    async def _keep_checkpoints(self, last: bool) -> None:
        """Deletes all but the latest, the best, the warm start's, those asked for or being read."""
        if self._mirror and last:
            await self._mirror.idle()
        latest = self._policy.step
        self._store.check_folder()
        checkpoints = Checkpoints(self._store.run_dir)
        best = best_kept(self._store.evals(), on_disk := checkpoints.steps(), latest)
        if on_disk:  # some backends keep theirs elsewhere
            checkpoints.link("latest", latest)
            checkpoints.link("best", best)
        copying = self._mirror.leases if self._mirror else ()
        every = self._config.run.keep_every
        asked = [step.policy_step for step in self._steps if every and step.step % every == 0]
        asked += [warm.policy_step] if (warm := warm_started(self._steps)) else []
        await self._backend.prune({latest, best, *asked, *self._services.executor.leases, *copying})
        if self._mirror and not last:
            self._mirror.update()

    async def _enter(self, status: str, rollouts: int | None = None) -> None:
        self._progress.phase(status, rollouts)
        await set_status(self._store, status, totals=self._totals.now())
