"""Reads what a command printed, without letting the model speak for the program."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rftkit.chat.messages import content_text
from rftkit.dispatch.outcomes import Accepted, Replied, outcome_of
from rftkit.records import Cause, Failure, Json

_DECIDING_FIELDS = ("reward", "status", "cause", "metrics")
_ESCAPED_CHARACTER = re.compile(r"\\u([0-9a-fA-F]{4})")
_ESCAPED_SPACE = re.compile(r"\\[nrt]")
_SCORED_ITSELF = Failure(
    Cause.AGENT_ERROR,
    "The command's last line gives a reward or a status that the model wrote, so it does not "
    "count. Print the model's text inside an object of your own, as in "
    '{"reward": 1, "reply": "..."}, or set agent.grader.',
)


def read_result(printed: str, written: str, has_grader: bool) -> Replied | Failure:
    """The outcome that a command's output gives. `written` is all that its model wrote."""
    printed = printed.rstrip()
    line = printed.rpartition("\n")[2]
    result = _as_object(line)
    if result is None:
        return Replied(None, result={"output": printed})
    fields = {name: result[name] for name in _DECIDING_FIELDS if name in result}
    if has_grader:
        fields.pop("reward", None)
    own = {name: value for name, value in fields.items() if _is_own(name, value, line, written)}
    outcome = _outcome_of(own)
    if isinstance(outcome, Failure):
        return _outcome_of({**own, "error": result.get("error")})
    claimed = _outcome_of(fields)
    if not outcome.rewards and (isinstance(claimed, Failure) or claimed.rewards):
        # Were it only left out, a model could escape a bad reward by writing that reward itself.
        outcome = replace(outcome, if_unscored=_SCORED_ITSELF)
    return replace(outcome, result=result)


def text_written(replies: Sequence[Json]) -> str:
    """All that a model wrote. Its texts are joined, as a program that streams them prints them."""
    texts = [content_text(reply) for reply in replies]
    thoughts = [reply.get("reasoning_content") or "" for reply in replies]
    calls = [call for reply in replies for call in reply.get("tool_calls") or ()]
    arguments = [str(call["function"]["arguments"]) for call in calls]
    return "\n".join(["".join(texts), *thoughts, *arguments])


def _as_object(line: str) -> Json | None:
    with suppress(ValueError, RecursionError):
        value = json.loads(line)
        if isinstance(value, dict):
            return value
    return None


def _outcome_of(fields: Json) -> Replied | Failure:
    outcome = outcome_of(fields)
    return Replied(None) if isinstance(outcome, Accepted) else outcome


def _is_own(name: str, value: object, line: str, written: str) -> bool:
    """Whether the line has this field more often than the model wrote it.

    So a program that quotes the reply beside its own reward is believed, even if the two agree.
    """
    by_model = _count(name, value, written)
    return not by_model or _count(name, value, line) > by_model


def _count(name: str, value: object, text: str) -> int:
    """How often a text gives a field this value."""
    plain = _unescaped(text)
    # JavaScript's objects and lenient JSON parsers need no quotes around a key.
    key = rf'(?:"{name}"|\{{\s*{name})\s*:\s*'
    starts = [found.end() for found in re.finditer(key, plain)]
    if _value_at(_unescaped(json.dumps(value)), 0) != value:
        return len(starts)  # Unescaping changes this value, so any could be it.
    return sum(_value_at(plain, start) == value for start in starts)


def _value_at(text: str, start: int) -> object:
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text, start)[0]
    return None


def _unescaped(text: str) -> str:
    """The text without the quoting of JSON strings and shells, however nested, in lower case."""
    count = 1
    while count:
        text, count = _ESCAPED_CHARACTER.subn(lambda found: chr(int(found[1], 16)), text)
    text = _ESCAPED_SPACE.sub(" ", text)
    return text.replace("\\", "").replace("'", '"').lower()
