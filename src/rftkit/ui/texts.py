"""Tasks and messages as the text that a page shows."""

from rftkit.evaluation.gate.report import cell_text
from rftkit.records import Json
from rftkit.tasks.agents.replay import RECORDED

_PREVIEW = 280


def columns_of(row: Json) -> dict[str, str]:
    """A task's columns, the prompt first. A replayed turn's history is in its rollouts."""
    if RECORDED in row:
        return {
            "prompt": cell_text(row.get("prompt", "")),
            "replays": f"Turn {_replayed_turn(row)} of transcript {row.get('transcript')}",
            "recorded reply": words_of(row[RECORDED]),
        }
    names = sorted(row, key=lambda name: name != "prompt")
    return {name: cell_text(row[name]) for name in names}


def title_of(row: Json) -> str:
    """What stands for a task in a list. The turns of one transcript share their prompt."""
    prompt = cell_text(row["prompt"] if "prompt" in row else next(iter(row.values())))
    return preview(f"Turn {_replayed_turn(row)}: {prompt}" if RECORDED in row else prompt)


def _replayed_turn(row: Json) -> int:
    return 1 + sum(message["role"] == "assistant" for message in row.get("messages", ()))


def preview(text: str) -> str:
    return text if len(text) <= _PREVIEW else f"{text[:_PREVIEW]}…"


def calls_of(message: Json) -> list[str]:
    functions = (call.get("function") or {} for call in message.get("tool_calls") or ())
    return [f"{each.get('name')}({cell_text(each.get('arguments', ''))})" for each in functions]


def words_of(message: Json) -> str:
    return "\n".join(filter(None, [cell_text(message.get("content") or ""), *calls_of(message)]))
