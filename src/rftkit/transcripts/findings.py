"""Counts what a source holds and what is not read of it, in room that does not grow with it."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from rftkit.console import one_line

_MOST_KINDS = 30
_MOST_PLACES = 5
_OTHER_REASON = "of other faults"
_OTHER_FIELDS = "others"
_PARTICULARS = re.compile(r"\d+|'[^']*'")


@dataclass
class Skipped:
    """The rows that were skipped for one `reason`, and the `places` of the first few."""

    reason: str
    count: int = 0
    places: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        first, *others = self.places
        sentence = f"{first}: skipped, as {self.reason}."
        if not others:
            return one_line(sentence)
        file = f"{first.rpartition(', ')[0]}, "
        named = "; ".join(place.removeprefix(file) for place in others)
        if self.count > len(self.places):
            named += "; ..."
        return one_line(f"{sentence} That is so of {self.count:,} in all (also {named}).")


@dataclass
class Findings:
    """`forms` counts rows, `unread` fields, and `passed` what holds no reply, such as tools' spans.

    `scores` counts traces' scores by name. `score` is the one that became the reward, and None if
    it is not clear which should.
    """

    forms: Counter[str] = field(default_factory=Counter)
    unread: Counter[str] = field(default_factory=Counter)
    passed: Counter[str] = field(default_factory=Counter)
    skipped: dict[str, Skipped] = field(default_factory=dict)
    scores: Counter[str] = field(default_factory=Counter)
    score: str | None = ""

    def skip(self, place: str, reason: str) -> None:
        kind = _PARTICULARS.sub("", reason)
        if kind not in self.skipped and len(self.skipped) >= _MOST_KINDS:
            kind = reason = _OTHER_REASON
        skipped = self.skipped.setdefault(kind, Skipped(reason))
        skipped.count += 1
        if len(skipped.places) < _MOST_PLACES:
            skipped.places.append(place)

    def not_read(self, names: Iterable[str]) -> None:
        for name in dict.fromkeys(names):
            has_room = name in self.unread or len(self.unread) < _MOST_KINDS
            self.unread[name if has_room else _OTHER_FIELDS] += 1

    def describe_passed(self) -> str:
        held = ", ".join(f"{count:,} {what}" for what, count in self.passed.most_common())
        return f"Passed over: {held}." if held else ""

    def warnings(self) -> list[str]:
        warnings = list(map(str, self.skipped.values()))
        if self.unread:
            named = ", ".join(f"`{name}` ({count:,})" for name, count in self.unread.most_common())
            warnings.append(
                one_line(f"These fields are not read, in this many rows each: {named}.")
            )
        return warnings
