"""A prompt beside its answer, as texts or messages: TRL's data sets, and Alpaca's."""

from collections.abc import Iterator
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms.items import Conversation, Item
from rftkit.transcripts.spellings.messages import are_messages, is_message
from rftkit.transcripts.spellings.values import decoded, list_in

NAME = "Prompts and completions"

PROMPTS = ("prompt", "instruction", "query", "question", "input")
_PREFERRED = ("chosen", "chosen_messages", "preferred_output")
ANSWERS = (*_PREFERRED, "completion", "response", "output")
_SYSTEM_PROMPTS = ("system", "system_prompt", "instructions")


def recognises(row: Json) -> bool:
    if any(are_messages(row.get(name)) for name in _PREFERRED):
        return True
    return bool(_name_in(row, PROMPTS) and _name_in(row, ANSWERS))


def read(row: Json) -> Iterator[Item]:
    row = dict(row)
    asked = _name_in(row, PROMPTS)
    prompt = row.pop(asked, [])
    if isinstance(prompt, dict) and are_messages(prompt.get("messages")):
        row |= prompt  # OpenAI's preferences have a whole request here.
        prompt = row.pop("messages")
    for name in ("input", "context"):
        if isinstance(prompt, str) and isinstance(row.get(name), str):
            more = row.pop(name)
            # A `prompt` may be a template that has already been filled with it.
            is_repeated = asked != "instruction" and more in prompt
            prompt = "\n".join(filter(None, [prompt, "" if is_repeated else more]))
    answer = _messages(row.pop(_name_in(row, ANSWERS)), "assistant")
    history = _messages(prompt, "user")
    if answer[0].get("role") in ("system", "user"):
        # Some data sets of preferences repeat the prompt in each answer.
        *history, last = answer
        answer = [last]
    for name in ("thinking", "reasoning", "reasoning_content"):
        if isinstance(row.get(name), str):
            answer[0] = {**answer[0], "reasoning_content": row.pop(name)}
    if name := _name_in(row, _SYSTEM_PROMPTS):
        row["system"] = row.pop(name)
    # Trainers learn only the completion, and the earlier rounds of Alpaca's `history`.
    history = [{**message, "weight": 0} for message in history]
    earlier = [each for entry in list_in(row.pop("history", None)) for each in _round(entry)]
    yield Conversation({**row, "messages": [*earlier, *history, *answer]})


def _round(entry: Any) -> list[Json]:
    """What one entry of `history` holds."""
    if is_message(entry):
        return [{**entry, "weight": 0}]
    if not isinstance(entry, list) or len(entry) != 2:
        raise ValueError("its `history` holds neither messages nor pairs of a prompt and a reply")
    return [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]


def _name_in(row: Json, names: tuple[str, ...]) -> str:
    return next((name for name in names if row.get(name) not in (None, [])), "")


def _messages(value: Any, role: str) -> list[Json]:
    inner = decoded(value)
    if are_messages(inner) or value == []:
        return list(inner)
    return [value] if is_message(value) else [{"role": role, "content": value}]
