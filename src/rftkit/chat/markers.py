"""Finds text that a tokenizer would read as a control token, such as the start of a turn."""

import re
from collections.abc import Iterator

from rftkit.chat.messages import parsed_arguments
from rftkit.records import Json

_OF_ANY_MODEL = re.compile(
    r"""<[|\uff5c][^<>\s|\uff5c]{1,60}[|\uff5c]?> | <\w{1,30}\|>
    | <(start|end)_of_\w{1,20}> | <(bos|eos|sop|eop|/?s|extra_id_\d+|SPECIAL_\d+|seed:[be]os)>
    | \[/?(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|TOOL_CONTENT|gMASK)\]
    | \[/?MODEL_SETTINGS\] | \[\|\w{1,20}\|\] | <</?SYS>>""",
    re.VERBOSE,
)
# A prompt may well explain these, but inside a tool's result they would end it.
_OF_A_RESULT = re.compile(r"</?tool_(response|result|output)>")


def turn_marker_in(messages: list[Json], tools: list[Json]) -> str | None:
    """The first text in a conversation that some family of models marks its turns with."""
    for text in texts_of(messages, tools):
        if found := _OF_ANY_MODEL.search(text):
            return found[0]
    for message in messages:
        if message["role"] == "tool" and (found := _OF_A_RESULT.search(message["content"])):
            return found[0]
    return None


def holding(marker: str) -> str:
    """Why a transcript with this marker is skipped."""
    return f"it holds {marker}, which a model would read as a control token and not as text"


def texts_of(messages: list[Json], tools: list[Json] | None) -> Iterator[str]:
    """Each text that a chat template may write, with the escapes in calls' arguments undone."""
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    waiting: list[object] = [messages, tools, *(parsed_arguments(c["function"]) for c in calls)]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            waiting += [*value, *value.values()]
        elif isinstance(value, list):
            waiting += value
