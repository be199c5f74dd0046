"""Replay: the policy answers a recorded history, and is rewarded for doing what was recorded."""

import json
import re
import unicodedata

from rftkit.chat.messages import content_text, parsed_arguments
from rftkit.records import Json, Task
from rftkit.tasks.phrases import word_count

RECORDED = "rftkit_recorded_reply"
"""The column that makes a task one of replay. `messages`, `tools` and `options` are its request."""

_FOR_THE_TOOL = 0.5
_MOST_WORDS = 4
_FEWEST_WORDS_OF_A_SENTENCE = 3
_SENTENCE_ENDS = tuple(".!?\N{IDEOGRAPHIC FULL STOP}\N{DEVANAGARI DANDA}\N{ARABIC QUESTION MARK}")
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def is_replay(task: Task) -> bool:
    return RECORDED in task.row


def can_check(recorded: Json) -> bool:
    """Whether a reply can be told right from wrong with no judge. Prose cannot."""
    text = content_text(recorded)
    is_data = recorded.get("tool_calls") or _structure(text) is not None
    return bool(is_data) or word_count(text) <= _MOST_WORDS


def is_for_the_judge(recorded: Json) -> bool:
    """Whether a judge, if there is one, scores it. Even a short sentence can be put another way."""
    text = unicodedata.normalize("NFKC", content_text(recorded)).strip()
    is_sentence = text.endswith(_SENTENCE_ENDS) and word_count(text) >= _FEWEST_WORDS_OF_A_SENTENCE
    return not recorded.get("tool_calls") and (is_sentence or not can_check(recorded))


def call_reward(reply: Json, recorded: Json) -> float:
    """1 for the same calls in any order. Half is for the tools, and half for their arguments."""
    made, wanted = (
        [call["function"] for call in each.get("tool_calls") or ()] for each in (reply, recorded)
    )
    pairs = [(_credit(a, b), m, w) for m, a in enumerate(made) for w, b in enumerate(wanted)]
    total, used, met = 0.0, set(), set()
    for credit, m, w in sorted(pairs, reverse=True):
        if m not in used and w not in met:
            total += credit
            used.add(m)
            met.add(w)
    # A call too many counts as one that is missing does, or calling everything would pay.
    return total / max(len(made), len(wanted))


def text_reward(reply: Json, recorded: Json) -> float:
    """1 for the same JSON value, or else for the very same text. Anything else earns 0."""
    if reply.get("tool_calls"):
        return 0.0
    ours, theirs = (
        unicodedata.normalize("NFC", content_text(each)).strip() for each in (reply, recorded)
    )
    wanted = _structure(theirs)
    if wanted is None:
        return float(ours == theirs)
    # An agent that parses bare JSON fails on a code fence.
    has_new_fence = _FENCED.fullmatch(ours) and not _FENCED.fullmatch(theirs)
    return float(not has_new_fence and _is_same(_structure(ours), wanted))


def _structure(text: str) -> Json | list[object] | None:
    """The JSON object or list that a text is, perhaps inside a code fence."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _credit(made: Json, wanted: Json) -> float:
    ours, theirs = parsed_arguments(made), parsed_arguments(wanted)
    if made["name"] != wanted["name"] or not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return 0.0
    names = ours.keys() | theirs.keys()
    same = sum(_is_same(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())
    return _FOR_THE_TOOL + (1 - _FOR_THE_TOOL) * (same / len(names) if names else 1)


def _is_same(ours: object, theirs: object) -> bool:
    """Equal as JSON values: 2.0 is 2, but true is not 1."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_is_same(ours[k], theirs[k]) for k in theirs)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    return ours == theirs and isinstance(ours, bool) == isinstance(theirs, bool)
