"""Scores the trajectories of a group against each other with a language model (RULER)."""

import asyncio
import json
import math
import random
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from rftkit.errors import RunError
from rftkit.llm import Llm, retrying
from rftkit.records import Alarm, Json, Trajectory
from rftkit.rewards.judge.errors import JudgeFailure, TooLong, Unusable
from rftkit.rewards.judge.records import JudgeSettings, Scores, Spend, Verdict
from rftkit.rewards.judge.transcript import reference_note, tools_of, transcript

if TYPE_CHECKING:
    from rftkit.rewards.judge.ruler import Ruler

__all__ = ["Judge", "JudgeSettings", "Preference", "Spend", "Verdict"]

# This many groups in a row with no usable reply mean that the judge is broken, not unlucky.
_MAX_UNUSABLE_GROUPS = 5
_MIN_TRANSCRIPT_CHARS = 1000
_SAME = "The two conversations are the same, so the judge was not asked."


class Preference(NamedTuple):
    """`win` is 1 if the first of two is better, 0.5 for a tie, and 0 if it is worse.

    The rest is what the judge said of each.
    """

    win: float
    of_first: str
    of_second: str


class Judge:
    """Asks a language model for scores, with retries. Many tasks of one event loop may call it.

    `recorded` gives, for a task's id, a good reply to judge against if there is one.
    """

    def __init__(
        self,
        settings: JudgeSettings,
        seed: int,
        recorded: Callable[[str], Json | str | None] = lambda task_id: None,
    ) -> None:
        self._recorded = recorded
        self.spend = Spend()  # failed attempts included
        self._settings, self._seed = settings, seed
        self._ruler: Ruler | None = None
        self._starting = asyncio.Lock()
        self._semaphore = asyncio.Semaphore(settings.concurrency)
        self._scored = 0
        self._unusable_in_a_row = 0
        self._unscored: Counter[str] = Counter()

    async def start(self) -> None:
        """Check the model's name and key now, before rollouts are spent. Optional."""
        await self._started()

    async def score(self, trajectories: list[Trajectory]) -> list[Verdict] | None:
        """A verdict for each trajectory in the given order, or None if the group is unscored.

        Raises `RunError` when asking again is pointless: the key or the model is refused, or
        group after group gets no usable reply.
        """
        return await self._judge(trajectories, shuffle=True) if trajectories else []

    async def compare(self, tuned: Trajectory, base: Trajectory) -> Preference | None:
        """Whether `tuned` is better, or None if that is left unscored.

        Both orders are judged and added up, so a liking for either position cancels out.
        """
        limit = self._settings.max_transcript_chars
        if transcript(tuned.turns, limit) == transcript(base.turns, limit):
            return Preference(0.5, _SAME, _SAME)
        first = await self._judge([tuned, base], shuffle=False)
        second = first and await self._judge([base, tuned], shuffle=False)
        if not first or not second:
            return None
        ours, theirs = first[0].score + second[1].score, first[1].score + second[0].score
        win = 0.5 if math.isclose(ours, theirs, abs_tol=1e-9) else float(ours > theirs)
        return Preference(win, _reasons(first[0], second[1]), _reasons(second[0], first[1]))

    def take_alarms(self) -> list[Alarm]:
        """Why groups were left unscored since this was last called."""
        unscored, self._unscored = self._unscored, Counter()
        return [
            Alarm("unscored", n, reason, f"The judge left {n} group{'s' * (n != 1)} unscored")
            for reason, n in unscored.most_common(3)
        ]

    async def _started(self) -> "Ruler":
        async with self._starting:
            self._ruler = self._ruler or await asyncio.to_thread(_load_ruler, self._settings)
            return self._ruler

    async def _judge(self, group: list[Trajectory], shuffle: bool) -> list[Verdict] | None:
        ruler, spent = await self._started(), list[Spend]()
        # It is held through the back-off, so a rate limit slows every group down.
        async with self._semaphore:
            scored_before = self._scored
            try:
                scores = await self._with_retries(ruler, group, shuffle, spent)
            except JudgeFailure as failure:
                self._leave_unscored(failure, others_scored=self._scored > scored_before)
                return None
            finally:
                self.spend = sum(spent, self.spend)
        self._scored, self._unusable_in_a_row = self._scored + 1, 0
        return _verdicts(scores, sum(spent, Spend()))

    async def _with_retries(
        self, ruler: "Ruler", group: list[Trajectory], shuffle: bool, spent: list[Spend]
    ) -> Scores:
        first = group[0].rollout
        order = random.Random(f"{self._seed} {first.slot or first.id}") if shuffle else None
        tools = tools_of([turn for each in group for turn in each.turns])
        limit = self._settings.max_transcript_chars
        recorded = self._recorded(first.slot.task_id) if first.slot else None

        async def attempt() -> Scores:
            nonlocal limit
            shown = await asyncio.to_thread(lambda: [transcript(t.turns, limit) for t in group])
            # Equal ones are shown once. Scored apart, the judge's noise would become an advantage.
            distinct = list({json.dumps(each): each for each in shown}.values())
            if order:
                order.shuffle(distinct)
            try:
                note = [reference_note(recorded, limit)] if recorded else []
                scores = await ruler.score([note + each for each in distinct], tools, spent)
            except TooLong:
                longest = max(len(json.dumps(each, ensure_ascii=False)) for each in shown)
                limit = max(_MIN_TRANSCRIPT_CHARS, min(limit, longest) // 2)
                raise
            return [scores[distinct.index(each)] for each in shown]

        retried = retrying(self._settings.retries, JudgeFailure, backoff=self._settings.backoff)
        return await retried(attempt)

    def _leave_unscored(self, failure: JudgeFailure, others_scored: bool) -> None:
        if not isinstance(failure, Unusable):
            self._unscored[str(failure)] += 1
            return
        reason = f"{failure}. It last sent: {failure.reply[:500]!r}"
        self._unscored[reason] += 1
        # Groups that fail finish last, so they only look consecutive when others succeeded.
        self._unusable_in_a_row += not others_scored
        always_empty = not self._scored and not failure.reply.strip()
        if always_empty or self._unusable_in_a_row >= _MAX_UNUSABLE_GROUPS:
            raise RunError(
                f"The judge {self._settings.model} gives no usable scores: {reason}\n"
                "Choose a `judge.model` that supports structured output and has room for a "
                "whole group, and check that `judge.rubric` asks for scores from 0 to 1."
            ) from failure


def _reasons(when_first: Verdict, when_second: Verdict) -> str:
    return (
        f"Shown first, it scored {when_first.score:g}: {when_first.explanation}\n"
        f"Shown second, it scored {when_second.score:g}: {when_second.explanation}"
    )


def _load_ruler(settings: JudgeSettings) -> "Ruler":
    llm = Llm(settings, "judge.model =")
    from rftkit.rewards.judge.ruler import Ruler

    return Ruler(settings, llm)


def _verdicts(scores: Scores, spend: Spend) -> list[Verdict]:
    count = len(scores)
    return [
        # These whole shares add up to the total exactly.
        Verdict(
            score,
            explanation,
            (spend.prompt_tokens + n) // count,
            (spend.completion_tokens + n) // count,
            spend.cost / count,
        )
        for n, (score, explanation) in enumerate(scores)
    ]
