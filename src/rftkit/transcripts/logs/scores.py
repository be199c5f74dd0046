"""Chooses which of a source's scores is the reward. Not every score is better when it is high."""

import re
from collections import Counter

from rftkit.console import commonest
from rftkit.errors import UsageError
from rftkit.transcripts.spellings.ratings import as_words

NO_SCORE = "none"

_FEEDBACK = re.compile(r"feedback|thumb|reward|\blike|user.?(score|rating)")
_NOT_A_MERIT = re.compile(
    r"toxic|halluc|harm|bias|error|fail|refus|violat|inject|jailbr|pii|risk|leak|malici|escalat"
    r"|frustr|distress|disagree|complain|negative|down|dislike|wrong|\bbad|\b(in|un|ir|non|not)"
    r"(correct|safe|helpful|relevant|valid|accura|faithful|resolved|\b)|out.of.scope|distance"
    r"|laten|duration|cost|token|length|count|\bloss|perplex"
)


def chosen_score(counts: Counter[str], wanted: str | None) -> str | None:
    """The `wanted` score, else the users' feedback, else the only one. None if that is unclear.

    A minus sign before the name says that a low score is good.
    """
    if wanted in (NO_SCORE, *counts) or (wanted and wanted.removeprefix("-") in counts):
        return wanted
    if wanted:
        found = f"It has {commonest(counts)}." if counts else "It has no scores."
        raise UsageError(f"The source has no score named {wanted!r}. {found}")
    if not counts:
        return NO_SCORE
    merits = [name for name in counts if not _NOT_A_MERIT.search(as_words(name))]
    feedback = [name for name in merits if _FEEDBACK.search(as_words(name))]
    if len(feedback) == 1:
        return feedback[0]
    return merits[0] if len(merits) == len(counts) == 1 else None


def ask_for_score(counts: Counter[str], setting: str) -> str:
    return (
        f"The traces have the scores {commonest(counts)}, and it is not clear which says "
        f"that one is good. Name it as {setting}, with a minus sign before the name if a low "
        f'score is good, or give "{NO_SCORE}" to use no score.'
    )
