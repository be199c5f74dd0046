"""Runs the agent on training tasks against a teacher model, and keeps the rollouts that pass."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from rftkit.concurrency import all_of
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.scoring import rewards_of
from rftkit.records import Policy, Slot, Task, Trajectory, Transcript
from rftkit.rewards.success import pass_mark, reaches, required_threshold
from rftkit.rollouts.describe import describe_teacher
from rftkit.rollouts.executor import Filled
from rftkit.rollouts.failures import failure_alarms
from rftkit.rollouts.outside import OutsideModel
from rftkit.rollouts.outside.production import UNREADABLE
from rftkit.rollouts.reuse import reusable
from rftkit.rollouts.services import Services
from rftkit.rollouts.usage import tokens_of
from rftkit.store import Store
from rftkit.transcripts.replies import Faults
from rftkit.transcripts.rollouts import from_trajectory

_TRIAL_TASKS = 8
"""These come first, so that an agent that earns nothing costs little."""
_PASSING_SCORE = 0.7
"""Of a judge's, which runs from 0 to 1 and seldom reaches the top."""
_ASKING = "which of the teacher's rollouts are good", "warm_start.min_reward"


@dataclass(frozen=True)
class Teacher:
    """One rollout for each task. They are stored like any other, so none is paid for twice."""

    config: Config
    model: OutsideModel
    store: Store
    services: Services
    progress: Progress

    async def transcripts(self, tasks: Sequence[Task], faults: Faults) -> list[Transcript]:
        """Those of the rollouts that pass. Replies that are not learned are counted in `faults`."""
        await self.store.add_tasks(tasks)
        earlier, numbered = self._earlier(), list(enumerate(tasks))
        slots: list[Filled] = []
        self.progress.phase("teaching", len(tasks))
        for some in (numbered[:_TRIAL_TASKS], numbered[_TRIAL_TASKS:]):
            slots += await all_of(self._fill(task, n, earlier.get(task.id)) for n, task in some)
            self._require_calls(slots)
            # Before the rest are paid for.
            rewards = rewards_of((slot.trajectory for slot in slots), self.config.rules)
            required_threshold(self._least, rewards, *_ASKING)
            if all(_reward(slot.trajectory) is None for slot in slots):
                break
        alarms = failure_alarms([failure for slot in slots for failure in slot.failures])
        alarms += self.services.judge.take_alarms() if self.services.judge else []
        alarms += self.services.take_alarms()
        for alarm in alarms:
            self.progress.warn(f"teacher: {alarm}")
        passed = self._passing([slot.trajectory for slot in slots])
        record = {"model": self.model.name, "tasks": len(slots), "passed": len(passed)}
        # What every attempt has used, in this process or an earlier one.
        await self.store.set_run(teacher=record | tokens_of(self._stored()))
        self.progress.say(f"teacher: {describe_teacher(self.store.run()['teacher'])}")
        if not passed:
            raise RunError(
                "No rollout of the teacher passed. Mend the cause in any warning above, lower "
                "warm_start.min_reward, or choose another warm_start.model. Rollouts that got a "
                "reward are kept, so after mending the reward, start a new run with --run-dir."
            )
        return [transcript for each in passed for transcript in self._transcripts_of(each, faults)]

    async def _fill(self, task: Task, position: int, earlier: Trajectory | None) -> Filled:
        executor, judge = self.services.executor, self.services.judge
        if earlier:
            filled = Filled.resumed(earlier, task, executor.rules)
        else:
            place = Slot(task.id, "teacher", 0, position, 0), Policy(self.model.name, 0)
            filled = await executor.fill(task, self.config.eval_sampling, lambda: place, self.model)
        trajectory = filled.trajectory
        is_unscored = _reward(trajectory) is None and not executor.rules.failure(trajectory)
        if (
            judge
            and is_unscored
            and trajectory.turns
            and (verdicts := await judge.score([trajectory]))
        ):
            id_ = trajectory.rollout.id
            await self.store.add_score(id_, verdicts[0].score, asdict(verdicts[0]))
            filled = Filled(self.store.trajectory(id_), filled.failures)
        self.progress.rollout_done()
        return filled

    def _require_calls(self, slots: list[Filled]) -> None:
        finished = [s.trajectory for s in slots if not self.config.rules.failure(s.trajectory)]
        if finished and not any(each.turns for each in finished):
            reasons = "".join(f" {alarm}" for alarm in self.services.take_alarms())
            raise UsageError(
                'warm_start.model = "production" has nothing to teach with, as the agent recorded '
                f"none of its model calls.{reasons} That takes `@rft_handler` and an adapter of "
                "rftkit 0.3.0 or newer. For any other agent, name the teacher's model, as in "
                '"openai/gpt-4.1".'
            )

    def _earlier(self) -> dict[str, Trajectory]:
        """This teacher's rollouts from an earlier process, unless all were misses."""
        is_reusable = reusable(self.store, self.config.rules)
        kept = {
            each.rollout.slot.task_id: each
            for each in self._stored()
            if each.rollout.slot and is_reusable(each)
        }
        return kept if not all(each.rollout.failure for each in kept.values()) else {}

    def _stored(self) -> list[Trajectory]:
        stored = (self.store.trajectory(each.id) for each in self.store.rollouts(split="teacher"))
        return [t for t in stored if t.turns and t.answered_by == self.model.name]

    @property
    def _least(self) -> float | None:
        assert self.config.warm_start is not None
        return self.config.min_reward(self.config.warm_start)

    def _passing(self, trajectories: list[Trajectory]) -> list[Trajectory]:
        assert self.config.warm_start is not None
        given = self.config.warm_start.min_reward
        least_score = _PASSING_SCORE if given is None else given
        least_reward = pass_mark(self._least, rewards_of(trajectories, self.config.rules), *_ASKING)
        passed = []
        for each in trajectories:
            reward = _reward(each)
            least = least_reward if each.rollout.rewards else least_score
            has_failed = self.config.rules.failure(each)
            if reward is not None and reaches(reward, least) and not has_failed:
                passed.append(each)
        return passed

    def _transcripts_of(self, trajectory: Trajectory, faults: Faults) -> list[Transcript]:
        try:
            for turn in trajectory.turns:
                if reason := turn.request.get(UNREADABLE):
                    raise ValueError(reason)
            return from_trajectory(trajectory, _reward(trajectory), faults)
        except ValueError as error:
            self.progress.warn(f"teacher: {trajectory.rollout.id} is skipped, as {error}.")
            return []


def _reward(trajectory: Trajectory) -> float | None:
    rollout = trajectory.rollout
    return sum(rollout.rewards) if rollout.rewards else rollout.score
