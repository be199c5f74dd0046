"""Compares texts loosely: two tasks with each other, and a reply with its task's answer."""

import re
import unicodedata

ANSWER_FORMAT = 'If you are asked for a single fact, end with a line "Answer: " and only that fact.'

_ANSWER_LINE = re.compile(r"\banswer\W{0,3}:(.*)", re.IGNORECASE)
_DECORATION = " *`\"'"
# A list of guesses also mentions the answer, so a mention must be worth less than the answer alone.
_MENTIONED = 0.5


def normalized(text: str) -> str:
    """A key that is equal for texts that differ only in case, spacing or final punctuation."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(" .?!")


def mentions(text: str, answer: str) -> bool:
    return bool(count_mentions(text, answer))


def count_mentions(text: str, answer: str) -> int:
    """How often `text` holds `answer`, and not just as a part of a longer word or number."""
    wanted = re.escape(normalized(answer))
    whole = rf"(?<![a-z0-9])(?<!\d[.,]){wanted}(?![a-z0-9]|[.,]\d)"
    return len(re.findall(whole, normalized(text))) if wanted else 0


def reward_for(reply: str, answer: str) -> float:
    """1 if the reply, or its last "Answer:" line, is the answer. Less if it only mentions it."""
    stated = [reply, *_ANSWER_LINE.findall(reply)][-1]
    if _bare(stated) == _bare(answer):
        return 1.0
    return _MENTIONED * mentions(stated, answer)


def _bare(text: str) -> str:
    return normalized(normalized(text).strip(_DECORATION))
