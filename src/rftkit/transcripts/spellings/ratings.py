"""A score's value, as a number or as a word."""

import math
import re
from typing import Any

_WORDS = {
    **dict.fromkeys(("good", "positive", "up", "thumbs up", "like", "yes", "true"), 1.0),
    **dict.fromkeys(("correct", "pass", "helpful", "\N{THUMBS UP SIGN}"), 1.0),
    **dict.fromkeys(("bad", "negative", "down", "thumbs down", "dislike", "no", "false"), 0.0),
    **dict.fromkeys(("incorrect", "fail", "unhelpful", "not helpful"), 0.0),
    "\N{THUMBS DOWN SIGN}": 0.0,
}


def number_in(value: Any) -> float | None:
    """A score's number, or that of a word such as "thumbs_down". None for any other text."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return _WORDS.get(as_words(str(value)))
    return number if math.isfinite(number) else None


def as_words(text: str) -> str:
    return re.sub(r"[\s_-]+", " ", text.strip().lower())
