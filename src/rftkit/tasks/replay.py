"""Replay: the policy answers a recorded history, and is rewarded for doing what was recorded."""

import re
from difflib import SequenceMatcher

from rftkit.chat.messages import content_text, parsed_arguments
from rftkit.records import Json, Task
from rftkit.tasks.answers import normalized

RECORDED = "rftkit_recorded_reply"
"""The column that makes a task one of replay. `messages`, `tools` and `options` are its request."""

_FOR_THE_TOOL = 0.5
# Other scripts may have no spaces, so they are compared a character at a time.
_WORD = re.compile(r"[a-z0-9]+|\w")


def is_replay(task: Task) -> bool:
    return RECORDED in task.row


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
    """The share of words that the two have in common, in order. Calling a tool instead earns 0."""
    if reply.get("tool_calls"):
        return 0.0
    ours, theirs = (normalized(content_text(each)) for each in (reply, recorded))
    if ours == theirs:
        return 1.0
    words = _WORD.findall(ours), _WORD.findall(theirs)
    return SequenceMatcher(None, *words, autojunk=False).ratio() if all(words) else 0.0


def _credit(made: Json, wanted: Json) -> float:
    ours, theirs = parsed_arguments(made), parsed_arguments(wanted)
    if made["name"] != wanted["name"] or not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return 0.0
    names = ours.keys() | theirs.keys()
    same = sum(_is_same(ours[name], theirs[name]) for name in ours.keys() & theirs.keys())
    return _FOR_THE_TOOL + (1 - _FOR_THE_TOOL) * (same / len(names) if names else 1)


def _is_same(ours: object, theirs: object) -> bool:
    return ours == theirs and isinstance(ours, bool) == isinstance(theirs, bool)
