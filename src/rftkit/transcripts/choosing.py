"""Which conversations may be imitated, by a warm start and by replay alike.

`replies.py` has the half of the rule that is about single replies, which reading applies.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rftkit.chat.markers import holding, turn_marker_in
from rftkit.errors import UsageError
from rftkit.records import Transcript
from rftkit.rewards.success import pass_mark, reaches
from rftkit.transcripts.authors import authors_of, describe_models, replaced_model
from rftkit.transcripts.held_out import HeldOutPrompts
from rftkit.transcripts.logs.scores import ask_for_score, describe_scores
from rftkit.transcripts.replies import Faults, describe_faults, mask_faulty
from rftkit.transcripts.sources import read_transcripts
from rftkit.transcripts.tally import Tally

_MOST_NAMED = 20


@dataclass(frozen=True)
class Criteria:
    """The settings of one `table` of the config. `least` is the reward that passes, if set."""

    table: str
    least: float | None
    requires_reward: bool
    unrated_from: str | list[str] | None
    group: str | list[str] | None = None
    reward_from: str | None = None


class Chooser:
    """Chooses transcripts. `left_out` counts the rest by reason, and `faults` unlearned replies."""

    def __init__(self, criteria: Criteria, warn: Callable[[str], None]) -> None:
        self._criteria, self._warn = criteria, warn
        self.left_out: Counter[str] = Counter()
        self.faults = Faults()
        self.models = ""
        """A sentence that lists the models of the transcripts that were read, if they name any."""
        self._least = 0.0
        self._splits = ""
        self._skipped = 0

    def read(self, source: str, root: Path) -> list[Transcript]:
        """Those that are rated good, or are unrated and by the model that is being replaced."""
        found = list(self._transcripts(source, root))
        rewards = [each.reward for each in found if each.reward is not None]
        self._least = pass_mark(
            self._criteria.least,
            rewards,
            f"which transcripts of {source} are good",
            f"{self._criteria.table}.min_reward",
        )
        trusted = self._trusted_models(found)
        kept = []
        for each in found:
            if reason := self._reason_against(each, trusted):
                self.left_out[reason] += 1
            else:
                kept.append(each)
        unrated = sum(each.reward is None for each in kept)
        if unrated and rewards:
            self._warn(
                f"{unrated:,} of {len(found):,} transcripts have no reward, and are taken as good. "
                f"To leave them out, set {self._criteria.table}.require_reward = true."
            )
        return kept

    def usable(
        self, transcripts: Sequence[Transcript], held_out: HeldOutPrompts
    ) -> list[Transcript]:
        """Those that hold neither a held-out prompt nor a turn marker."""
        self._splits = held_out.splits
        unseen = held_out.without(transcripts)
        self.left_out += Counter(validation=len(transcripts) - len(unseen))
        kept = []
        for each in unseen:
            if marker := turn_marker_in(each.messages, each.tools):
                self.skip(each, "markers", holding(marker))
            else:
                kept.append(each)
        return kept

    def skip(self, transcript: Transcript, reason: str, why: str) -> None:
        """Count a transcript under `reason`, and name it if it is among the first."""
        self.left_out[reason] += 1
        self._skipped += 1
        if self._skipped <= _MOST_NAMED:
            name = transcript.source or f"Transcript {transcript.id}"
            self._warn(f"{name}: skipped, as {why}.")

    def describe(self, heading: str) -> str:
        """What is not learned from, in a sentence or two. Empty if everything is."""
        table = self._criteria.table
        reasons = {
            "validation": f"with a {self._splits} task's prompt",
            "reward": f"with a reward under {self._least:g} ({table}.min_reward)",
            "unrated": f"with no reward ({table}.require_reward)",
            "model": f"with no reward from another model ({table}.unrated_from)",
            "markers": "with a turn marker in their text",
            "unfit": "that the model cannot take",
        }
        counts = self.left_out
        parts = [f"{counts[code]:,} {words}" for code, words in reasons.items() if counts[code]]
        sentences = [f"{heading}: {', '.join(parts)}."] if parts else []
        return " ".join([*sentences, describe_faults(self.faults)]).strip()

    def _transcripts(self, source: str, root: Path) -> Iterator[Transcript]:
        """Those of the chosen groups. Scores must not be passed over without the user's word."""
        group = self._criteria.group or []
        tally = Tally()
        yield from read_transcripts(
            source,
            self._warn,
            root,
            self.faults,
            groups=[group] if isinstance(group, str) else group,
            reward_from=self._criteria.reward_from,
            tally=tally,
        )
        if tally.score is None:
            raise UsageError(ask_for_score(tally.scores, f"{self._criteria.table}.reward_from"))
        if tally.scores.keys() - {tally.score} and not self._criteria.reward_from:
            self._warn(
                f"Of the scores {describe_scores(tally.scores)}, only {tally.score} is the reward. "
                f"To use another, set {self._criteria.table}.reward_from."
            )

    def _reason_against(self, transcript: Transcript, trusted: set[str]) -> str | None:
        if transcript.reward is not None:
            return None if reaches(transcript.reward, self._least) else "reward"
        if self._criteria.requires_reward:
            return "unrated"
        return None if authors_of(transcript.model) <= trusted else "model"

    def _trusted_models(self, transcripts: list[Transcript]) -> set[str]:
        """The models whose unrated transcripts are taken as good."""
        named = [each for each in transcripts if each.model]
        if not named:
            return set()
        self.models = f"The transcripts are from {describe_models(named)}."
        if self._criteria.requires_reward or all(each.reward is not None for each in named):
            return set()
        setting = f"{self._criteria.table}.unrated_from"
        given = self._criteria.unrated_from or replaced_model(named)
        if given is None:
            raise UsageError(
                f"{self.models} It is not clear which model is being replaced, and another's "
                f"answers must not be imitated unless they were rated. Name it as {setting}, or "
                f"set {self._criteria.table}.require_reward = true."
            )
        names = [given] if isinstance(given, str) else given
        known = {name for each in named for name in authors_of(each.model)}
        for name in names:
            if not authors_of(name) <= known:
                raise UsageError(f"{setting} names {name}, which wrote none. {self.models}")
        self.models += f" Those with no reward are used only from {', '.join(names)}."
        return {author for name in names for author in authors_of(name)}


def as_chosen_now(saved: list[Transcript], held_out: HeldOutPrompts) -> list[Transcript]:
    """A run's saved transcripts, with a weight of 0 on each reply that may no longer be learned.

    The test tasks may be newer than they are, and an earlier release may have chosen them.
    """
    unseen = set(map(id, held_out.without(saved)))
    chosen = []
    for each in saved:
        if id(each) in unseen and not turn_marker_in(each.messages, each.tools):
            messages, _ = mask_faulty(each.messages, each.tools)
        else:
            messages = [{**message, "weight": 0} for message in each.messages]
        chosen.append(replace(each, messages=messages))
    return chosen
