"""Which conversations may be imitated, by a warm start and by replay alike.

`replies.py` has the half of the rule that is about single replies, which reading applies.
"""

import random
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from rftkit.chat.markers import holding, turn_marker_in
from rftkit.console import commonest
from rftkit.errors import UsageError
from rftkit.records import Transcript
from rftkit.rewards.success import USUAL_TOP, pass_mark, reaches
from rftkit.tasks.settings import TranscriptSettings
from rftkit.transcripts.authors import Authorship, authors_of, describe_models, replaced_model
from rftkit.transcripts.captured import CapturedCall, Skips
from rftkit.transcripts.findings import Findings
from rftkit.transcripts.held_out import HeldOutPrompts
from rftkit.transcripts.logs.scores import ask_for_score
from rftkit.transcripts.replies import Faults, describe_faults, mask_faulty
from rftkit.transcripts.sampling import Draw
from rftkit.transcripts.sources import nothing_usable, read_source, transcripts_of

_SCRATCH_IN_MEMORY = 32 * 2**20


@dataclass(frozen=True)
class Criteria:
    """The `settings` of one `table` of the config. `least` is the reward that passes, if set.

    If there are too many good transcripts, `seed` draws a sample.
    """

    table: str
    settings: TranscriptSettings
    least: float | None
    seed: int

    def name_of(self, key: str) -> str:
        """How a user sets this key. With no `table`, it is an option of a command."""
        return f"{self.table}.{key}" if self.table else f"--{key.replace('_', '-')}"

    @property
    def requiring_reward(self) -> str:
        name = self.name_of("require_reward")
        return f"{name} = true" if self.table else name


class _Kind(NamedTuple):
    """All that decides whether a transcript is good. `passes` is None if it has no reward."""

    passes: bool | None
    model: str


@dataclass
class _Census:
    """What is known of a whole source. `authorships` are of those that name a model."""

    kinds: Counter[_Kind] = field(default_factory=Counter)
    authorships: list[Authorship] = field(default_factory=list)
    rewards: set[float] = field(default_factory=set)


class Chooser:
    """Chooses transcripts. `left_out` counts the rest by reason, and `faults` unlearned replies."""

    def __init__(self, criteria: Criteria, warn: Callable[[str], None]) -> None:
        self._criteria, self._settings, self._warn = criteria, criteria.settings, warn
        self.left_out: Counter[str] = Counter()
        self.faults = Faults()
        self.models = ""
        """A sentence that lists the models of the transcripts that were read, if they name any."""
        self._least = 0.0
        self._splits = ""
        self._skips = Skips(warn)

    def read(self, source: str, root: Path) -> list[Transcript]:
        """Those that are rated good, or are unrated and by the model that is being replaced.

        What is good is judged by the whole source, even where only a sample of it is returned.
        """
        criteria = self._criteria
        with tempfile.SpooledTemporaryFile(_SCRATCH_IN_MEMORY) as scratch:
            most = self._settings.max_transcripts
            draw = Draw[Transcript | CapturedCall](most, criteria.seed, scratch)
            census = self._count(source, root, draw)
            self._least = pass_mark(
                criteria.least,
                census.rewards,
                f"which transcripts of {source} are good",
                criteria.name_of("min_reward"),
            )
            trusted = self._trusted_models(census)
            good = Counter[_Kind]()
            for kind, count in census.kinds.items():
                if reason := self._reason_against(kind, trusted):
                    self.left_out[reason] += count
                else:
                    good[kind] = count
            drawn = transcripts_of(draw.sample(good), self._warn, self.faults)
            # One captured call may hold the conversations of several models.
            kept = [each for each in drawn if not self._reason_against(self._kind(each), trusted)]
        kept = self._at_most(kept)
        self._say_how_many(good, census, len(kept))
        return kept

    def _count(self, source: str, root: Path, draw: Draw[Transcript | CapturedCall]) -> _Census:
        findings = Findings()
        group = self._settings.group or []
        groups = [group] if isinstance(group, str) else group
        found = read_source(
            source, self._warn, root, self.faults, findings, groups, self._settings.reward_from
        )
        start = deque(islice(found, self._settings.max_transcripts + 1))
        is_large = len(start) > self._settings.max_transcripts
        found = chain((start.popleft() for _ in range(len(start))), found)
        census = _Census()
        # Translating a call takes far longer than reading it, so of many only the sample's are.
        for each in found if is_large else transcripts_of(found, self._warn, self.faults):
            authorships = _authorships(each)
            kinds = [_Kind(self._passes(each.reward), own.model) for own in authorships]
            census.kinds.update(kinds)
            census.authorships += [own for own in authorships if own.model]
            if kinds and each.reward is not None:
                census.rewards.add(each.reward)
            draw.add(each, {kind for kind in kinds if kind.passes is not False})
        if not census.kinds:
            raise nothing_usable(source, self.faults, findings)
        self._check_scores(findings)
        return census

    def _check_scores(self, findings: Findings) -> None:
        """A trace that some score marks as bad must not be taken as unrated in silence."""
        setting = self._criteria.name_of("reward_from")
        if findings.score is None:
            raise UsageError(ask_for_score(findings.scores, setting))
        if len(findings.scores) > 1 and not self._settings.reward_from:
            self._warn(
                f"Of the scores {commonest(findings.scores)}, only {findings.score} is the "
                f"reward. To use another, set {setting}."
            )

    def _passes(self, reward: float | None) -> bool | None:
        """If no reward is set as the least and it is not the usual one, `pass_mark` refuses."""
        least = self._criteria.least
        return None if reward is None else reaches(reward, USUAL_TOP if least is None else least)

    def _kind(self, transcript: Transcript) -> _Kind:
        return _Kind(self._passes(transcript.reward), transcript.model)

    def _at_most(self, transcripts: list[Transcript]) -> list[Transcript]:
        """A sample of calls gives more transcripts than that, if some hold several."""
        if len(transcripts) <= self._settings.max_transcripts:
            return transcripts
        chosen = random.Random(self._criteria.seed).sample(
            range(len(transcripts)), self._settings.max_transcripts
        )
        return [transcripts[at] for at in sorted(chosen)]

    def _say_how_many(self, good: Counter[_Kind], census: _Census, kept: int) -> None:
        criteria = self._criteria
        unrated = sum(count for kind, count in good.items() if kind.passes is None)
        if unrated and census.rewards:
            self._warn(
                f"{unrated:,} of {census.kinds.total():,} transcripts have no reward, and are "
                f"taken as good. To leave them out, set {criteria.requiring_reward}."
            )
        if good.total() > self._settings.max_transcripts:
            self.left_out["sample"] += good.total() - kept
            seed = f", by train.seed = {criteria.seed}" if criteria.table else ""
            self._warn(
                f"Taking a random sample of {kept:,} of the {good.total():,} good transcripts"
                f"{seed}. To use more, raise {criteria.name_of('max_transcripts')}."
            )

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
        self._skips.add(transcript.source or f"Transcript {transcript.id}", why)

    def describe(self, heading: str) -> str:
        """What is not learned from, in a sentence or two. Empty if everything is."""
        name_of = self._criteria.name_of
        reasons = {
            "validation": f"with a {self._splits} task's prompt",
            "reward": f"with a reward under {self._least:g} ({name_of('min_reward')})",
            "unrated": f"with no reward ({name_of('require_reward')})",
            "model": f"with no reward from another model ({name_of('unrated_from')})",
            "sample": f"outside the sample ({name_of('max_transcripts')})",
            "markers": "with a turn marker in their text",
            "unfit": "that the model cannot take",
        }
        counts = self.left_out
        parts = [f"{counts[code]:,} {words}" for code, words in reasons.items() if counts[code]]
        sentences = [f"{heading}: {', '.join(parts)}."] if parts else []
        return " ".join([*sentences, describe_faults(self.faults)]).strip()

    def _reason_against(self, kind: _Kind, trusted: set[str]) -> str | None:
        if kind.passes is not None:
            return None if kind.passes else "reward"
        if self._settings.require_reward:
            return "unrated"
        return None if authors_of(kind.model) <= trusted else "model"

    def _trusted_models(self, census: _Census) -> set[str]:
        """The models whose unrated transcripts are taken as good."""
        named = census.authorships
        if not named:
            return set()
        self.models = f"The transcripts are from {describe_models(named)}."
        has_unrated = any(kind.model and kind.passes is None for kind in census.kinds)
        if self._settings.require_reward or not has_unrated:
            return set()
        setting = self._criteria.name_of("unrated_from")
        given = self._settings.unrated_from or replaced_model(named)
        if given is None:
            raise UsageError(
                f"{self.models} It is not clear which model is being replaced, and another's "
                f"answers must not be imitated unless they were rated. Name it as {setting}, or "
                f"set {self._criteria.requiring_reward}."
            )
        names = [given] if isinstance(given, str) else given
        known = {name for each in named for name in authors_of(each.model)}
        for name in names:
            if not authors_of(name) <= known:
                raise UsageError(f"{setting} names {name}, which wrote none. {self.models}")
        self.models += f" Those with no reward are used only from {', '.join(names)}."
        return {author for name in names for author in authors_of(name)}


def _authorships(found: Transcript | CapturedCall) -> list[Authorship]:
    """A captured call that is not translated counts as a transcript for each of its models."""
    if isinstance(found, Transcript):
        pairs = [(found.model, found.asked_model)]
        at = found.captured_at
    else:
        pairs = found.models()
        at = found.record.get("started_at")
    return [Authorship(sys.intern(model), sys.intern(asked), at) for model, asked in pairs]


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
