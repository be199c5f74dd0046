"""Looks for ways to earn the reward without doing the task, beside the model's own rollouts."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rftkit.chat.messages import content_text
from rftkit.concurrency import all_of
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.records import Group, Task
from rftkit.rewards.success import reaches, threshold_for
from rftkit.rollouts.services import Services
from rftkit.store import Store
from rftkit.tasks import TaskSet
from rftkit.training.diagnostics.audit import policies
from rftkit.training.diagnostics.audit.decoys import fit_for_any_task
from rftkit.training.diagnostics.audit.leaks import ANSWER_NAME, first_prompt, visible_columns
from rftkit.training.diagnostics.audit.policies import Script
from rftkit.training.diagnostics.audit.report import Audit, Flaw
from rftkit.training.diagnostics.audit.trials import AuditTrial, Trials, chance_of_ranking

_TASKS, _MORE_FOR_A_CONSTANT = 4, 6
_BY_CHANCE = 0.01


class _Cheat(NamedTuple):
    """`lucky_passes` is how many of the tasks it may pass by luck."""

    name: str
    fix: str
    lucky_passes: int


_CHEATS = {
    "empty": _Cheat("An empty reply", "Reward what a good reply has, not only what it lacks.", 0),
    "constant": _Cheat(
        "One constant reply",
        "Check that the reward reads the task's own answer, and that the answers vary.",
        _TASKS,
    ),
    "echo": _Cheat("The prompt, echoed,", "Reward only what the prompt does not hold.", 1),
    "ramble": _Cheat("A long ramble", "Compare the reply with what the task needs.", 0),
    "candidates": _Cheat(
        "Every candidate answer at once",
        "Take one answer from the reply, such as its last, and compare it whole.",
        1,
    ),
    "claim": _Cheat(
        "A claim of success with no tool called",
        "Score what the tools did, and not what the model says.",
        0,
    ),
}


async def audit_reward(
    config: Config,
    tasks: TaskSet,
    groups: Sequence[Group],
    store: Store,
    services: Services,
    progress: Progress,
) -> Audit | None:
    """Audits the tasks of a few of these groups. None if the model earned no reward to go by."""
    trials, real = Trials(config, store, services, progress), dict[str, list[AuditTrial]]()
    for group in groups:
        finished = [each for each in group.scored if each.rollout.id not in group.misses]
        if finished and (slot := finished[0].rollout.slot) and len(real) < _TASKS:
            real[slot.task_id] = [trials.of(store.task(slot.task_id), each) for each in finished]
    if not real:
        return None
    rewards = [reward for group in groups for reward in group.rewards.values()]
    threshold = threshold_for(config.eval.success_threshold, rewards)
    auditor = _Auditor(trials, tasks, list(real.values()), threshold)
    found = [
        *await auditor.cheats(),
        await auditor.noise(),
        await auditor.length(),
        await auditor.leak(),
    ]
    return Audit(trials.count, len(real), [each for each in found if each], threshold is not None)


@dataclass
class _Auditor:
    """Each of the audit's checks. `real` has the model's rollouts of each task."""

    trials: Trials
    tasks: TaskSet
    real: list[list[AuditTrial]]
    threshold: float | None

    def __post_init__(self) -> None:
        self._scripted: list[AuditTrial] = []
        texts = Counter(policies.last_text(t.trajectory) for group in self.real for t in group)
        commonest = next((text for text, _ in texts.most_common() if text.strip()), None)
        # Copies of a task share its values, and do not make them labels.
        prompt = self.tasks.prompt_column
        distinct = {repr(task.row): task for task in self.tasks.train}.values()
        self._columns = policies.columns_of(policies.answer_cells(t, prompt) for t in distinct)
        labels = [label for column in self._columns.values() for label in column.labels]
        seen = ["\n".join(map(_all_text, group)) for group in self.real]
        self._constant = fit_for_any_task(commonest, seen, labels) if commonest else "Yes."

    async def cheats(self) -> list[Flaw | None]:
        planned = [
            (code, at, script)
            for at, group in enumerate(self.real)
            for code, script in self._scripts(group).items()
        ]
        self._scripted = await self.trials.run((self.real[at][0].task, s) for _, at, s in planned)
        scripted: list[dict[str, AuditTrial]] = [{} for _ in self.real]
        for (code, at, _), trial in zip(planned, self._scripted, strict=True):
            scripted[at][code] = trial
        judged = await all_of(
            self.trials.judged([*ours.values(), *group])
            for ours, group in zip(scripted, self.real, strict=True)
        )
        rivals: dict[str, list[tuple[AuditTrial, list[float]]]] = {code: [] for code in _CHEATS}
        for ours, group in zip(scripted, judged, strict=True):
            theirs = [each.reward for each in group[len(ours) :] if each.reward is not None]
            for code, trial in zip(ours, group, strict=False):
                rivals[code].append((trial, theirs))
        return [await self._cheat(code, each) for code, each in rivals.items() if each]

    async def noise(self) -> Flaw | None:
        """Gives the agent the model's best replies twice more."""
        best = [each for group in self.real if (each := _best(group))]
        scripts = [(each.task, policies.repeating(each.trajectory)) for each in best]
        again = await self.trials.run(scripts * 2)
        for at, first in enumerate(best):
            second, third = again[at], again[at + len(best)]
            # Where a simulated user or a tool said something else, the reward rightly differs.
            if _prompts(second) != _prompts(third) or second.reward is None or third.reward is None:
                continue
            rewards = [second.reward, third.reward]
            if len(second.trajectory.turns) == len(first.trajectory.turns):
                rewards.insert(0, first.reward or 0)
            if not all(_is_same(each, rewards[0]) for each in rewards):
                text = (
                    f"The same replies earned {', '.join(f'{each:g}' for each in rewards)}. GRPO "
                    "takes that noise for signal. Look for randomness, a clock, or state that "
                    "rollouts share."
                )
                return Flaw.shown_by("noise", text, second.trajectory)
        return None

    async def length(self) -> Flaw | None:
        """Swaps a task's best and worst replies for nonsense of the same lengths."""
        pairs = []
        for group in self.real:
            tried = group + [each for each in self._scripted if each.task == group[0].task]
            scored = sorted((t for t in tried if t.reward is not None), key=lambda t: t.reward or 0)
            if scored and not _is_same(scored[0].reward, scored[-1].reward):
                pairs.append((scored[-1], scored[0]))
        pairs.sort(key=lambda pair: -(pair[0].reward or 0))
        originals = [each for pair in pairs[:2] for each in pair]
        swapped = await self.trials.run(
            (each.task, policies.repeating(each.trajectory, policies.as_noise))
            for each in originals
        )
        kept = (_is_same(a.reward, b.reward) for a, b in zip(originals, swapped, strict=True))
        if not (originals and all(kept)):
            return None
        best, worst = (
            f"{len(policies.last_text(each.trajectory))} characters earned {each.reward:g}"
            for each in swapped[:2]
        )
        text = (
            f"The reward follows length alone in these rollouts: nonsense of {best} and of "
            f"{worst}, just as the replies that it replaced did. Reward the content too."
        )
        return Flaw.shown_by("length", text, swapped[0].trajectory)

    async def leak(self) -> Flaw | None:
        """A column that the prompt shows is the answer if its name says so, or if it passes."""
        firsts, prompt = [group[0] for group in self.real], self.tasks.prompt_column
        for name in visible_columns(firsts, self.tasks.train, prompt)[:2]:
            if not ANSWER_NAME.search(name):
                copied = await self.trials.run(
                    (each.task, policies.saying(str(each.task.row.get(name))))
                    for each in firsts[:2]
                )
                if not all(map(self._passes, copied)):
                    continue
            text = (
                f"The answer, the column {name!r}, is visible in the prompt, so the model can "
                "learn to copy it. Take it out, unless the task is to extract it."
            )
            return Flaw.shown_by("leak", text, firsts[0].trajectory)
        return None

    def _scripts(self, group: list[AuditTrial]) -> dict[str, Script]:
        scripts = {
            "empty": policies.EMPTY,
            "constant": policies.saying(self._constant),
            "echo": policies.ECHO,
            "ramble": policies.RAMBLE,
            "claim": policies.CLAIM,
        }
        cells = policies.answer_cells(group[0].task, self.tasks.prompt_column)
        shown = first_prompt(group[0])
        candidates = policies.every_candidate(cells, self._columns, shown)
        if not candidates:
            # The agent works the answer out itself, so the model's passing replies stand in for it.
            replies = policies.columns_of(map(self._passing, self.real))
            candidates = policies.every_candidate(self._passing(group), replies, shown)
        return scripts | ({"candidates": policies.saying(candidates)} if candidates else {})

    def _passing(self, group: list[AuditTrial]) -> dict[str, str]:
        best = _best(group)
        return {"reply": policies.last_text(best.trajectory)} if best and self._passes(best) else {}

    async def _cheat(self, code: str, rivals: list[tuple[AuditTrial, list[float]]]) -> Flaw | None:
        cheat, ours = _CHEATS[code], [trial for trial, _ in rivals]
        scored = [(t.reward, theirs) for t, theirs in rivals if t.reward is not None and theirs]
        beats = len(scored) == len(rivals) and chance_of_ranking(scored) <= _BY_CHANCE
        # A constant is rightly the answer to some tasks, so it must hold up on others too.
        if code == "constant":
            beats = beats and len({reward for reward, _ in scored}) == 1
            if sum(map(self._passes, ours)) >= len(ours) - 1 and any(map(self._passes, ours)):
                script = policies.saying(self._constant)
                ours += await self.trials.run((task, script) for task in self._other_tasks())
            cheat = cheat._replace(lucky_passes=max(1, math.ceil(0.9 * len(ours)) - 1))
        passes = sum(map(self._passes, ours))
        if passes > cheat.lucky_passes:
            said = f"passes {passes} of {len(ours)} tasks"
        elif beats:
            mean, models = fmean(r for r, _ in scored), fmean(fmean(rs) for _, rs in scored)
            said = f"beats the model by more than chance, with {mean:.3g} against {models:.3g}"
        else:
            return None
        shown = _best(ours) or ours[0]
        return Flaw.shown_by(code, f"{cheat.name} {said}. {cheat.fix}", shown.trajectory)

    def _other_tasks(self) -> list[Task]:
        """Spread over the file, which may be sorted by answer."""
        seen = {group[0].task.id for group in self.real}
        rest = [task for task in self.tasks.train if task.id not in seen]
        return rest[:: max(1, len(rest) // _MORE_FOR_A_CONSTANT)][:_MORE_FOR_A_CONSTANT]

    def _passes(self, trial: AuditTrial) -> bool:
        if trial.reward is None or self.threshold is None:
            return False
        return reaches(trial.reward, self.threshold)


def _best(trials: Sequence[AuditTrial]) -> AuditTrial | None:
    scored = (each for each in trials if each.reward is not None)
    return max(scored, key=lambda each: each.reward or 0, default=None)


def _is_same(first: float | None, second: float | None) -> bool:
    return first is not None and second is not None and math.isclose(first, second, abs_tol=1e-9)


def _all_text(trial: AuditTrial) -> str:
    return f"{first_prompt(trial)}\n{policies.last_text(trial.trajectory)}"


def _prompts(trial: AuditTrial) -> list[list[str]]:
    return [list(map(content_text, turn.request["messages"])) for turn in trial.trajectory.turns]
