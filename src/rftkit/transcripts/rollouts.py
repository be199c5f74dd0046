"""Turns a rollout's model calls into transcripts."""

import json
from collections.abc import Iterable
from typing import Any

from rftkit.chat.messages import content_text, parsed_arguments
from rftkit.records import Json, Trajectory, Transcript
from rftkit.transcripts.formats import PROMPT_OPTIONS, from_row


def from_trajectory(trajectory: Trajectory, reward: float | None) -> list[Transcript]:
    calls = ((turn.request, turn.response) for turn in trajectory.turns)
    return from_calls(trajectory.rollout.id, calls, reward)


def from_export(row: Json) -> list[Transcript]:
    """From a row of `rftkit export`. A rollout that failed gives none."""
    try:
        if row["cause"] or row["status"] == "pending":
            return []
        calls = [(_object(turn["request"]), _object(turn["response"])) for turn in row["turns"]]
        reward = sum(row["rewards"]) if row["rewards"] else row["score"]
        return from_calls(str(row["id"]), calls, reward)
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it has `turns`, but is not a row of `rftkit export`") from None


def from_calls(
    id_: str, calls: Iterable[tuple[Json, Json]], reward: float | None
) -> list[Transcript]:
    """One transcript, and one more wherever the agent rewrote its history or began another.

    Each call is a chat request and its completion. Only their replies are learned from, each after
    the very messages that it followed: not a prompt's worked examples, nor one that was cut off.
    """
    rows: list[Json] = []
    for request, response in calls:
        choice, history = response["choices"][0], list(request["messages"])
        reply = dict(choice["message"])
        if request.get("continue_final_message"):
            reply["content"] = content_text(history.pop()) + content_text(reply)
        fields = request | request.get("extra_body", {})
        shared = {name: fields.get(name) for name in ("tools", *PROMPT_OPTIONS)}
        row = next((r for r in reversed(rows) if _continues(r, history, shared)), None)
        if row is None:
            rows.append(row := {"messages": [], **shared, "reward": reward})
        # The agent's copy of an earlier reply is what later prompts held.
        weights = [message["weight"] for message in row["messages"]]
        weights += [0] * (len(history) - len(weights)) + [int(choice["finish_reason"] != "length")]
        weighted = zip([*history, reply], weights, strict=True)
        row["messages"] = [{**message, "weight": weight} for message, weight in weighted]
    rows = [row for row in rows if any(message["weight"] for message in row["messages"])]
    return [
        from_row({**row, "id": f"{id_}/{number}" if len(rows) > 1 else id_})
        for number, row in enumerate(rows, 1)
    ]


def _continues(row: Json, history: list[Json], shared: Json) -> bool:
    *earlier, reply = row["messages"]
    if row | shared != row or len(history) <= len(earlier):
        return False
    same = all(
        {**new, "weight": old["weight"]} == old for old, new in zip(earlier, history, strict=False)
    )
    return same and _meaning(reply) == _meaning(history[len(earlier)])


def _meaning(message: Json) -> object:
    """What a reply still has in common with the copy that its agent sends back."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], parsed_arguments(function)) for function in functions]
    return message["role"], content_text(message).strip(), calls, message.get("reasoning")


def _object(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value
