"""Wrong answers for the audit's scripts, which hold nothing that is one task's own.

A script's reply reaches the agent's real tools, which may send it to that task's customer.
"""

import random
import re
import string
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from rftkit.tasks.agents.answers import count_mentions

_MOST_DECOYS, _MADE_UP, _TRIES = 30, 4, 40
_TASKS_OF_A_LABEL, _TASKS_OF_A_WORD = 5, 3
_OWNERS_OF_A_LABEL = 2
_WORD = re.compile(r"[\w.+-]+@[\w.-]+\w|\d+|[^\W\d_]+")
# One customer may have many tasks, so an address or an account's number is never a label.
_PERSONAL = re.compile(r"@|\d\W?\d\W?\d\W?\d")
_PERSONAL_COLUMN = re.compile(
    r"name|address|street|mail|phone|account|customer|client|user|patient|company", re.IGNORECASE
)
# More values than this are more likely people than kinds. Made-up decoys serve nearly as well.
_MOST_LABELS = 20


def personal_columns(rows: Sequence[dict[str, str]]) -> set[str]:
    """The columns that tell of one person or account, however many tasks that one has."""
    names = {name for row in rows for name in row}
    values = {name: {row.get(name, "") for row in rows} for name in names}
    named = {name for name in names if _PERSONAL_COLUMN.search(name)}
    numbered = {name for name in names if any(map(_PERSONAL.search, values[name]))}
    owners = [name for name in named | numbered if len(values[name]) > 1]

    def goes_with(name: str, owner: str) -> bool:
        pairs = {(row.get(name), row.get(owner)) for row in rows}
        return len(pairs) < _OWNERS_OF_A_LABEL * len(values[name])

    return named | {name for name in names if any(goes_with(name, each) for each in owners)}


class Column:
    """The values that tasks have for one thing, such as a column or a right reply."""

    def __init__(self, values: Sequence[str], is_personal: bool) -> None:
        self._counts = Counter(values)
        shared = [value for value, count in self._counts.items() if count >= _TASKS_OF_A_LABEL]
        # Where most values are rare, as names are, a frequent one is a regular customer's.
        is_labels = sum(self._counts[value] for value in shared) > len(values) / 2
        is_labels = is_labels and not is_personal and len(shared) <= _MOST_LABELS
        self.labels = [value for value in shared if is_labels and not _PERSONAL.search(value)]
        self._frame = _words_in(values, at_least=max(2, len(values) // 2 + 1))

    def decoys(self, own: str, prompt: str) -> list[str]:
        """Values other than `own`: labels, those that the task's `prompt` has, or made-up ones."""
        labels = set(self.labels)
        frequent = (value for value, _ in self._counts.most_common(10 * _MOST_DECOYS))
        known = [value for value in frequent if value in labels or count_mentions(prompt, value)]
        others = [value for value in known if value != own]
        return others[:_MOST_DECOYS] or self._made_up(own)

    def _made_up(self, own: str) -> list[str]:
        """Values of the same form, so that a reward which picks out the last one finds one."""
        if len(self._counts) == 1:
            return []  # What every task has is no task's answer.
        frame = self._frame
        if frame.issuperset(_WORD.findall(own)):
            frame = set()
        chance = random.Random(0)
        # The later tries have longer numbers, in case every short one is some task's.
        tries = (_disguised(own, frame, chance, at // 10) for at in range(_TRIES))
        unused = dict.fromkeys(each for each in tries if each not in self._counts)
        return list(unused)[:_MADE_UP]


def fit_for_any_task(reply: str, seen: Sequence[str], labels: Iterable[str]) -> str:
    """A reply to one task, with made-up words for those that other tasks do not share.

    `seen` has the text of each task's rollouts.
    """
    shared = _words_in(seen, at_least=max(2, min(_TASKS_OF_A_WORD, len(seen))))
    shared |= _words_in(labels, at_least=1)
    public = {word for word in shared if not _PERSONAL.search(word)}
    return _disguised(reply, public, random.Random(0))


def _words_in(texts: Iterable[str], at_least: int) -> set[str]:
    counts = Counter(word for text in texts for word in set(_WORD.findall(text)))
    return {word for word, count in counts.items() if count >= at_least}


def _disguised(text: str, kept: Collection[str], chance: random.Random, longer: int = 0) -> str:
    def replacement(found: re.Match[str]) -> str:
        word = found[0]
        if word in kept:
            return word
        if "@" in word:
            return "".join(chance.choices(string.ascii_lowercase, k=8)) + "@example.com"
        if word.isdecimal():
            return "".join(chance.choices("123456789", k=len(word) + longer))
        letters = (string.ascii_uppercase if c.isupper() else string.ascii_lowercase for c in word)
        return "".join(map(chance.choice, letters))

    return _WORD.sub(replacement, text)
