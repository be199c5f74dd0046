"""ShareGPT: `conversations`, whose turns each have `from` and `value`."""

from collections.abc import Iterator
from typing import Any

from rftkit.chat.formats import calls_in_text, lists_tools, split_results
from rftkit.records import Json
from rftkit.transcripts.forms.items import Conversation, Item
from rftkit.transcripts.spellings.values import decoded, with_names_folded

NAME = "ShareGPT"

_NAMES = {"from": "role", "value": "content"}
_ASSISTANTS = ("gpt", "assistant")


def recognises(row: Json) -> bool:
    turns = decoded(row.get("conversations") or row.get("conversation"))
    return isinstance(turns, list) and bool(turns) and all(map(_is_turn, turns))


def read(row: Json) -> Iterator[Item]:
    row = dict(row)
    turns = decoded(row.pop("conversations", None) or row.pop("conversation"))
    if isinstance(row.get("chosen"), str) and turns[-1].get("from") not in _ASSISTANTS:
        row["chosen"] = {"from": "gpt", "value": row["chosen"]}
    if _is_turn(row.get("chosen")):
        turns = [*({**turn, "weight": 0} for turn in turns), row.pop("chosen")]
    messages = [message for turn in turns for message in _messages(turn)]
    if messages[0]["role"] == "system" and lists_tools(messages[0]):
        row.pop("tools", None)  # The prompt would list them twice.
    yield Conversation({**row, "messages": messages})


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and "from" in with_names_folded(turn, _NAMES)


def _messages(turn: Json) -> Iterator[Json]:
    """Hermes's data sets write calls and their results between tags."""
    message = {_NAMES.get(key, key): v for key, v in with_names_folded(turn, _NAMES).items()}
    text = message.get("content")
    if message["role"] in _ASSISTANTS and isinstance(text, str):
        rest, calls = calls_in_text(text)
        if calls:
            message |= {"content": rest, "tool_calls": [call["function"] for call in calls]}
    elif message["role"] == "tool":
        results, rest = split_results({"role": "user", "content": text})
        if results and not rest.strip():
            yield from ({"role": "tool", "content": result} for result in results)
            return
    yield message
