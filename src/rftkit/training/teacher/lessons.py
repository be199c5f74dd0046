"""Finds a good conversation for each task on which a whole group has failed.

GRPO learns from the differences within a group, so it cannot teach what no rollout did.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rftkit.chat.messages import content_text
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.records import Alarm, Group, Json, Lesson, Task, Transcript
from rftkit.rewards.passing import passes
from rftkit.rewards.success import threshold_for
from rftkit.rollouts.services import Services
from rftkit.store import Store
from rftkit.tasks import TaskSet
from rftkit.tasks.splits import digest_of
from rftkit.training.teacher.selection import Selection
from rftkit.training.teacher.teacher import Teacher
from rftkit.transcripts.saved import TRAINED_FILE, load_transcripts
from rftkit.transcripts.withdrawals import Withdrawals


@dataclass(frozen=True)
class Help:
    """The `lessons` for one step, with its share of the step's metrics and alarms."""

    lessons: list[Lesson] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    alarms: list[Alarm] = field(default_factory=list)


class Tutor:
    """Takes a lesson from what the run has stored, and asks the teacher only if there is none."""

    def __init__(
        self,
        config: Config,
        tasks: TaskSet,
        store: Store,
        services: Services,
        progress: Progress,
        teacher: Teacher | None,
    ) -> None:
        assert config.warm_start is not None
        self._config, self._settings, self._tasks = config, config.warm_start, tasks
        self._store, self._services, self._progress = store, services, progress
        self._teacher = teacher
        least = config.min_reward(self._settings)
        self._withdrawals = Withdrawals(self._settings.transcripts or "", config.root, least)

    async def help(self, groups: Sequence[Group], step: int) -> Help:
        stuck = self._stuck(groups)
        found = await asyncio.to_thread(self._stored_for, stuck)
        metrics: dict[str, float] = {"stuck_groups": len(stuck)}
        alarms: list[Alarm] = []
        if self._teacher:
            before = self._teacher.tasks_run
            asked = {group.number: task for task, group in stuck if task.id not in found}
            taught, alarms = await self._teacher.help_with(asked, step)
            found |= taught
            metrics["teacher_tasks"] = self._teacher.tasks_run - before
        lessons = []
        for transcripts in found.values():
            if lesson := await self._selection.lesson(transcripts, self._services):
                lessons.append(lesson)
        return Help(lessons, metrics | {"lessons": len(lessons)}, alarms)

    @cached_property
    def _selection(self) -> Selection:
        """It indexes every task's prompt, which a run that is never stuck has no use for."""
        return Selection(self._config, self._tasks, self._progress)

    def _stuck(self, groups: Sequence[Group]) -> list[tuple[Task, Group]]:
        given = self._config.eval.success_threshold
        if given is None and self._settings.model:
            given = self._settings.min_reward
        rewards = (reward for group in groups for reward in group.rewards.values())
        threshold = threshold_for(given, rewards)
        stuck = []
        for group in sorted(groups, key=lambda group: group.number):
            if threshold is None or group.outcome == "failed":
                continue
            if not any(passes(each, self._config.rules, threshold) for each in group.scored):
                slot = group.trajectories[0].rollout.slot
                assert slot is not None
                stuck.append((self._store.task(slot.task_id), group))
        return stuck

    def _stored_for(self, stuck: list[tuple[Task, Group]]) -> dict[str, list[Transcript]]:
        """For each task's id, a stored transcript that answers what the model was first asked."""
        found = {}
        for task, group in stuck:
            asked = (each.turns[0].request["messages"] for each in group.scored if each.turns)
            messages = next(asked, None)
            if messages and self._prompts[self._prompt_of(task)] == 1:
                *_, conversation = _conversations(messages)
                if transcript := self._stored.get(conversation):
                    found[task.id] = transcript
        withdrawn = self._withdrawals.among(each.id for each in found.values())
        return {id_: [each] for id_, each in found.items() if each.id not in withdrawn}

    @cached_property
    def _stored(self) -> dict[str, Transcript]:
        """The warm start's transcripts, under each conversation that they reply to."""
        path = self._store.run_dir / TRAINED_FILE
        stored: dict[str, Transcript] = {}
        for transcript in self._selection.as_now(load_transcripts(path) if path.exists() else []):
            conversations = list(_conversations(transcript.messages))
            stored |= {conversations[at - 1]: transcript for at in transcript.replies}
        return stored

    @cached_property
    def _prompts(self) -> Counter[str]:
        """A prompt that several tasks share does not say which of them a transcript is of."""
        return Counter(map(self._prompt_of, self._tasks.train))

    def _prompt_of(self, task: Task) -> str:
        return digest_of(task.row.get(self._tasks.prompt_column, task.row))


def _conversations(messages: Iterable[Json]) -> Iterator[str]:
    """A digest of what has been said, after each message.

    System messages are left out, as the gateway may write tools into them.
    """
    digest = ""
    for message in messages:
        if message["role"] not in ("system", "developer"):
            digest = digest_of([digest, message["role"], content_text(message).strip()])
        yield digest
