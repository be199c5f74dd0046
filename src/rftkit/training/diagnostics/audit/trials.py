"""Runs the real agent against scripts, and scores what comes of it as training would."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rftkit.concurrency import all_of
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.records import Policy, Slot, Task, Trajectory
from rftkit.rollouts.services import Services
from rftkit.store import Store
from rftkit.training.diagnostics.audit.policies import Script, ScriptedModel


class AuditTrial(NamedTuple):
    """A rollout of `task`. `reward` is None if it earned none of its own."""

    task: Task
    trajectory: Trajectory
    reward: float | None


@dataclass
class Trials:
    config: Config
    store: Store
    services: Services
    progress: Progress
    count: int = 0

    async def run(self, scripts: Iterable[tuple[Task, Script]]) -> list[AuditTrial]:
        """One rollout for each, with the agent's own reward."""
        model, scripts = ScriptedModel(), list(scripts)
        await self.store.add_tasks(task for task, _ in scripts)
        self.progress.phase("auditing the reward", len(scripts))
        return await all_of(self._one(task, model, model.add(script)) for task, script in scripts)

    def of(self, task: Task, trajectory: Trajectory) -> AuditTrial:
        rewards = None if self.config.rules.failure(trajectory) else trajectory.rollout.rewards
        return AuditTrial(task, trajectory, sum(rewards) if rewards else None)

    async def judged(self, trials: Sequence[AuditTrial]) -> list[AuditTrial]:
        """One task's trials with the judge's share, if it has one. Its scores are relative."""
        judge, rules = self.services.judge, self.config.rules
        finished = [each for each in trials if not rules.failure(each.trajectory)]
        if not judge or (not rules.judge_weight and None not in (t.reward for t in finished)):
            return list(trials)
        verdicts = await judge.score([each.trajectory for each in finished]) or []
        rewards = {}
        for each, verdict in zip(finished, verdicts, strict=False):
            rollout = replace(each.trajectory.rollout, score=verdict.score)
            rewards[rollout.id] = (rules.earned(Trajectory(rollout, each.trajectory.turns)) or [0])[
                0
            ]
        return [each._replace(reward=rewards.get(each.trajectory.rollout.id)) for each in trials]

    async def _one(self, task: Task, model: ScriptedModel, script: str) -> AuditTrial:
        self.count += 1
        place = Slot(task.id, "validation", 0, self.count, 0), Policy(script, 0)
        sampling = self.config.train_sampling
        filled = await self.services.executor.fill(task, sampling, lambda: place, model)
        self.progress.rollout_done()
        return self.of(task, filled.trajectory)


def chance_of_ranking(rivals: Iterable[tuple[float, Sequence[float]]]) -> float:
    """The chance that rewards would rank this high among their groups, were they just members.

    Each pair is a script's reward for a task, and the model's. It is an exact permutation test.
    """
    observed, chances = 0, {0: 1.0}
    for ours, theirs in rivals:
        group = [ours, *theirs]
        ranks = [sum((each > other) - (each < other) for other in group) for each in group]
        observed += ranks[0]
        shares, before, chances = Counter(ranks), chances, {}
        for total, chance in before.items():
            for rank, count in shares.items():
                chances[total + rank] = chances.get(total + rank, 0) + chance * count / len(group)
    return sum(chance for total, chance in chances.items() if total >= observed)
