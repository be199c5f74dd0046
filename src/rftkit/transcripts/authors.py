"""Tells the model that is being replaced from the others that answered, such as a canary."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from rftkit.console import commonest, one_line

ROUTED = " (routed)"
"""What follows the name of a small model that was tried before production."""

_JOINER = " + "
_SNAPSHOT = re.compile(r"([-@](\d{4}-\d\d-\d\d|\d{8}|latest))(-v\d:\d)?$")
# Only these providers' numbers are snapshots. A user's own may be those of different models.
_NUMBERED = re.compile(r"^(gpt-.*(?=-\d{4}$)|gemini-.*(?=-00\d$))")
_BEDROCK_REGION = re.compile(r"^(us|us-gov|eu|apac|jp|au|ca|global)\.")
_BY_CHANCE = 0.05
_LEAST_SHARE = 0.1
_CLEAR_LEAD = 1.5
_MOST_NAMED = 8


class Authorship(NamedTuple):
    """Who wrote a transcript, and when. One is kept for each in a source, however many."""

    model: str
    asked_model: str
    captured_at: float | None


def joined(models: Iterable[str | None]) -> str:
    """The `model` of a transcript whose replies these wrote."""
    return _JOINER.join(dict.fromkeys(filter(None, models)))


@lru_cache(maxsize=1024)
def authors_of(model: str) -> frozenset[str]:
    """The models in a transcript's `model`, without their providers, regions and snapshots."""
    return frozenset(map(_without_snapshot, _names_in(model)))


def replaced_model(transcripts: Sequence[Authorship]) -> str | None:
    """The model that was there first, or else that clearly answered most. None if unclear."""
    stand_ins = _stand_ins(transcripts)
    answers = [
        name
        for each in sorted(transcripts, key=lambda each: each.captured_at or 0)
        for name in sorted(authors_of(each.model) - stand_ins)
    ]
    counts = Counter(answers)
    if len(counts) < 2:
        return next(iter(counts), None)
    (busiest, most), (second, next_most) = counts.most_common(2)
    first = answers[0]
    share = counts[first] / len(answers)
    alone = len(list(takewhile(first.__eq__, answers)))
    if all(each.captured_at for each in transcripts) and share**alone < _BY_CHANCE:
        # A few early calls may as well be a developer's trial of another model.
        return first if share >= _LEAST_SHARE else None
    if most < _CLEAR_LEAD * next_most or _work_together(transcripts, busiest, second):
        return None
    # A canary may have most of the traffic. It is the providers whose models have snapshots.
    hosted = _with_snapshots(transcripts) - stand_ins
    return None if hosted and busiest not in hosted else busiest


def describe_models(transcripts: Sequence[Authorship]) -> str:
    counts = Counter(one_line(each.model) for each in transcripts if each.model)
    return commonest(counts, _MOST_NAMED)


def _names_in(model: str) -> list[str]:
    names = filter(None, model.lower().split(_JOINER))
    return [_BEDROCK_REGION.sub("", name.rpartition("/")[2]) for name in names]


def _without_snapshot(name: str) -> str:
    numbered = _NUMBERED.match(name)
    return numbered[0] if numbered else _SNAPSHOT.sub("", name)


def _with_snapshots(transcripts: Sequence[Authorship]) -> set[str]:
    names = {name for model in {each.model for each in transcripts} for name in _names_in(model)}
    return {_without_snapshot(name) for name in names if _without_snapshot(name) != name}


def _work_together(transcripts: Sequence[Authorship], one: str, other: str) -> bool:
    """Whether both answered in one call of the agent, which then uses several models."""
    by_call: dict[float, set[str]] = defaultdict(set)
    for each in transcripts:
        if each.captured_at:  # The transcripts of one call share its time.
            by_call[each.captured_at] |= authors_of(each.model)
    return any({one, other} <= models for models in by_call.values())


def _stand_ins(transcripts: Sequence[Authorship]) -> set[str]:
    """Models that answered in the place of one that also answers by its own name."""
    pairs = {(each.asked_model, each.model) for each in transcripts}
    named = [(authors_of(asked), authors_of(served)) for asked, served in pairs]
    own = {name for asked, served in named for name in asked & served}
    routed = {name for _, served in named for name in served if name.endswith(ROUTED)}
    return routed | ({name for asked, served in named if asked & own for name in served} - own)
