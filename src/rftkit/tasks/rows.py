"""Turns the values that a reader parsed into rows that have a prompt and can be sent as JSON."""

import re
from dataclasses import dataclass
from typing import Any

from rftkit.records import Json
from rftkit.sources import Parsed, SourceReport
from rftkit.sources.rows import USUAL_PROMPT_NAMES, is_messages, within_limits

_ID_NAME = re.compile(r"(?i:(^|[\W_])(u?u?id|idx|index|key|#))$|[a-z]I[Dd]$")
_ID_VALUE = re.compile(r"[\w./:#-]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Rows:
    """The usable rows of a source, and the column that agents get as `prompt`.

    `places` has each row's number, which completes `source`, as in "tasks.csv, line".
    """

    rows: list[Json]
    prompt_column: str
    source: str
    places: list[int]
    warnings: list[str]
    problems: list[str]


def usable_rows(parsed: Parsed, report: SourceReport, prompt_column: str | None) -> Rows:
    """Keep the rows that can be tasks, and report each of the others."""
    places, rows = [], []
    for place, value in parsed:
        try:
            rows.append(within_limits(_with_prompt(value, prompt_column)))
            places.append(place)
        except ValueError as error:
            report.skip(place, str(error))
    column = "prompt"
    if rows and not any(column in row for row in rows):
        column = _first_column(rows, places[0], report)
        # JSON rows may each order their keys differently, and the payload takes a row's first.
        rows = [{column: None, **row} for row in rows]

    kept, kept_places = [], []
    for place, row in zip(places, rows, strict=True):
        if _is_blank(prompt := row.get(column)):
            report.skip(place, f"its {column!r} is missing or empty")
            continue
        if is_messages(prompt) and any(map(_is_tool_result, row[column])):
            report.note(
                place,
                "the prompt holds a tool call and its result, which may leak the answer. This is "
                "a transcript, not a task: cut each conversation before its first assistant turn.",
            )
        kept.append(row)
        kept_places.append(place)
    if not kept:
        raise report.nothing_usable()
    source = f"{report.name}, {report.unit}"
    return Rows(kept, column, source, kept_places, report.warnings(), report.problems)


def _first_column(rows: list[Json], place: int, report: SourceReport) -> str:
    """Name the column that stands in for a missing `prompt`. If it holds ids, that is a problem."""
    first, *others = rows[0]
    likelier = [name for usual in USUAL_PROMPT_NAMES for name in others if name.lower() == usual]
    if named_id := _ID_NAME.search(first):
        likelier += [name for name in others if " " in str(rows[0][name])]
    remark = f"no column is named 'prompt', so agents get the first, {first!r}, as their prompt."
    if likelier and (named_id or all(_ID_VALUE.fullmatch(str(r.get(first))) for r in rows[:100])):
        advice = f'It looks like an id. Set `tasks.prompt_column = "{likelier[0]}"`.'
        report.problems.append(report.note(place, f"{remark} {advice}"))
    else:
        report.note(place, f"{remark} Set `tasks.prompt_column` to choose.")
    return first


def _is_blank(prompt: Any) -> bool:
    if isinstance(prompt, str):
        return not prompt.strip()
    if is_messages(prompt):
        return all(_is_blank(message.get("content")) for message in prompt)
    return prompt is None or prompt == []


def _is_tool_result(message: Json) -> bool:
    """OpenAI gives a result a role of its own. Anthropic and Bedrock make it a content block."""
    blocks = message["content"] if isinstance(message.get("content"), list) else []
    return message["role"] in ("tool", "function") or any(
        isinstance(block, dict) and ("tool_use_id" in block or "toolResult" in block)
        for block in blocks
    )


def _with_prompt(value: Any, prompt_column: str | None) -> Json:
    """The value as a row, with its prompt under the key `prompt` if it has one."""
    if isinstance(value, str) or is_messages(value):
        return {"prompt": value}
    if not (isinstance(value, dict) and value):
        raise ValueError("it is not an object with fields, a text or a list of messages")
    if (key := prompt_column or "prompt") not in value:
        key = next((name for name in value if name.strip().lower() == key.lower()), key)
    if prompt_column:
        if key not in value:
            names = ", ".join(map(repr, list(value)[:20]))
            raise ValueError(f"it has no column {key!r}, only {names}")
        return {**value, "prompt": value[key]}
    if key != "prompt":
        return {"prompt" if name == key else name: cell for name, cell in value.items()}
    if key not in value and is_messages(value.get("messages")):
        # A supervised file ends each conversation with the answer, which the agent must not see.
        prompt = list(value["messages"])
        while prompt and prompt[-1]["role"] == "assistant":
            prompt.pop()
        return {"prompt": prompt, **value}
    return value
