"""Chooses the transcripts that a warm start trains on, and says what it leaves out and why."""

from collections import Counter
from collections.abc import Iterable
from itertools import batched, islice

from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import UsageError
from rftkit.records import Transcript
from rftkit.rollouts.services import Services
from rftkit.tasks import TaskSet
from rftkit.transcripts import read_transcripts
from rftkit.transcripts.held_out import HeldOutPrompts
from rftkit.transcripts.passing import RewardFilter

_MOST_NAMED = 20
# How many transcripts go to the backend in one call.
_CHUNK = 64


class Selection:
    """The transcripts that are `kept` so far, and a count of those `left_out` for each reason."""

    def __init__(self, config: Config, tasks: TaskSet, progress: Progress) -> None:
        self._config, self._progress = config, progress
        self._held_out = HeldOutPrompts(tasks)
        self.kept: list[Transcript] = []
        self.left_out: Counter[str] = Counter()
        settings = config.warm_start
        assert settings is not None
        least = (
            config.eval.success_threshold if settings.min_reward is None else settings.min_reward
        )
        self._passing = RewardFilter("warm_start", least, settings.require_reward)

    def read(self, source: str) -> None:
        """Add a source's transcripts, less those whose reward does not pass."""
        for each in read_transcripts(source, self._progress.warn, self._config.root):
            if self._passing.passes(each):
                self.add([each])
            else:
                self.left_out["reward"] += 1
        if notice := self._passing.notice():
            self._progress.warn(notice)

    def add(self, transcripts: Iterable[Transcript]) -> None:
        for each in transcripts:
            if self._held_out.are_in(each):
                self.left_out["validation"] += 1
            else:
                self.kept.append(each)

    async def fit_to_model(self, services: Services) -> None:
        """Leave out, whole, each transcript that is too long or that the model cannot write."""
        fitting = []
        for chunk in batched(self.kept, _CHUNK):
            model = services.policy.model
            turns = [await services.runtime.supervised_turns(each, model) for each in chunk]
            problems = iter(await services.backend.turn_problems([t for ts in turns for t in ts]))
            for transcript, own in zip(chunk, turns, strict=True):
                if not (found := list(filter(None, islice(problems, len(own))))):
                    fitting.append(transcript)
                    continue
                self.left_out["unfit"] += 1
                if self.left_out["unfit"] <= _MOST_NAMED:
                    name = transcript.source or f"Transcript {transcript.id}"
                    self._progress.warn(f"{name}: skipped, as {found[-1]}.")
        self.kept = fitting

    def require_some(self) -> None:
        if not self.kept:
            raise UsageError(f"No transcript is left for the warm start. {self}")

    def __str__(self) -> str:
        validation, unfit = self.left_out["validation"], self.left_out["unfit"]
        parts = [
            *[f"{validation:,} with a validation task's prompt"] * bool(validation),
            *self._passing.left_out(),
            *[f"{unfit:,} that the model cannot take"] * bool(unfit),
        ]
        return f"Left out: {', '.join(parts)}." if parts else "None was left out."
