"""Chooses the transcripts that a run imitates, and says what it leaves out and why."""

from collections.abc import Sequence
from itertools import batched, islice

from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import UsageError
from rftkit.records import Lesson, SupervisedTurn, Transcript
from rftkit.rollouts.services import Services
from rftkit.tasks import TaskSet
from rftkit.transcripts.choosing import Chooser, Criteria, as_chosen_now
from rftkit.transcripts.held_out import HeldOutPrompts

# How many transcripts go to the backend in one call.
_CHUNK = 64


class Selection:
    """The transcripts that are `kept` so far. The `chooser` has the counts of the rest."""

    def __init__(self, config: Config, tasks: TaskSet, progress: Progress) -> None:
        self._config, self._progress = config, progress
        self._held_out = HeldOutPrompts(tasks)
        self.kept: list[Transcript] = []
        settings = config.warm_start
        assert settings is not None
        criteria = Criteria("warm_start", settings, config.min_reward(settings), config.train.seed)
        self.chooser = Chooser(criteria, progress.warn)

    def read(self, source: str) -> None:
        """Add those of a source's transcripts that are known to be good."""
        self.add(self.chooser.read(source, self._config.root))
        if self.chooser.models:
            self._progress.say(self.chooser.models)

    def add(self, transcripts: Sequence[Transcript]) -> None:
        self.kept += self.chooser.usable(transcripts, self._held_out)

    def as_now(self, saved: list[Transcript]) -> list[Transcript]:
        """These, each in its place, but with no reply that would not be chosen now."""
        return as_chosen_now(saved, self._held_out)

    async def fit_to_model(self, services: Services) -> None:
        """Leave out, whole, each transcript that is too long or that the model cannot write."""
        fitting = []
        self._progress.phase("fitting", len(self.kept))
        for chunk in batched(self.kept, _CHUNK):
            fitting += [transcript for transcript, _ in await self._fitting(chunk, services)]
            for _ in chunk:
                self._progress.rollout_done()
        self.kept = fitting

    async def lesson(self, transcripts: Sequence[Transcript], services: Services) -> Lesson:
        """What may be imitated of one task's transcripts, by the same rules. None is `kept`."""
        usable = self.chooser.usable(transcripts, self._held_out)
        return [turn for _, turns in await self._fitting(usable, services) for turn in turns]

    async def _fitting(
        self, transcripts: Sequence[Transcript], services: Services
    ) -> list[tuple[Transcript, list[SupervisedTurn]]]:
        model, fitting = services.policy.model, []
        turns = [await services.runtime.supervised_turns(each, model) for each in transcripts]
        problems = iter(await services.backend.turn_problems([t for ts in turns for t in ts]))
        for transcript, own in zip(transcripts, turns, strict=True):
            if found := list(filter(None, islice(problems, len(own)))):
                self.chooser.skip(transcript, "unfit", found[-1])
            else:
                fitting.append((transcript, own))
        return fitting

    def require_some(self) -> None:
        if not self.kept:
            raise UsageError(f"No transcript is left for the warm start. {self}")

    def __str__(self) -> str:
        return self.chooser.describe("Left out") or "None was left out."
