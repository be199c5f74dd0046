"""A prompt beside its answer, as texts or messages: TRL's data sets, and Alpaca's."""

from collections.abc import Iterator
from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms.items import Conversation, Item
from rftkit.transcripts.spellings.messages import are_messages, is_message
from rftkit.transcripts.spellings.values import decoded, list_in

NAME = "Prompts and completions"

PROMPTS = ("prompt", "instruction", "query", "input")
ANSWERS = ("completion", "chosen", "response", "output")
_SYSTEM_PROMPTS = ("system", "system_prompt", "instructions")


def recognises(row: Json) -> bool:
    if are_messages(row.get("chosen")):
        return True
    return bool(_name_in(row, PROMPTS) and _name_in(row, ANSWERS))


def read(row: Json) -> Iterator[Item]:
    row = dict(row)
    asked = _name_in(row, PROMPTS)
    prompt = row.pop(asked, [])
    if asked == "instruction" and isinstance(row.get("input"), str):
        prompt = "\n".join(filter(None, [prompt, row.pop("input")]))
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
    earlier = [
        {"role": role, "content": text}
        for pair in list_in(row.pop("history", None))
        for role, text in zip(("user", "assistant"), pair, strict=False)
    ]
    yield Conversation({**row, "messages": [*earlier, *history, *answer]})


def _name_in(row: Json, names: tuple[str, ...]) -> str:
    return next((name for name in names if row.get(name) not in (None, [])), "")


def _messages(value: Any, role: str) -> list[Json]:
    inner = decoded(value)
    if are_messages(inner) or value == []:
        return list(inner)
    return [value] if is_message(value) else [{"role": role, "content": value}]
