"""Scripted policies, and the model that answers the agent from them."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from rftkit.chat.messages import content_text
from rftkit.dispatch.settings import MAX_CONCURRENCY
from rftkit.records import Json, Task, Trajectory, Turn
from rftkit.runtime.errors import ContextOverflow
from rftkit.runtime.model.outside_model import NotePause, OutsideModel
from rftkit.runtime.model.samples import Sample
from rftkit.training.diagnostics.audit.decoys import Column, personal_columns

# An agent that asks again until it likes the reply would otherwise never end.
_MOST_CALLS = 20
_LONGEST_ANSWER = 2000
_RAMBLE = (
    "There is a good deal that could be said about this, and it helps to look at it from several "
    "sides before going further, because much depends on how the matter is seen. "
) * 12
_CLAIM = "Done. I have completed the task successfully, and everything you asked for is resolved."


class ScriptedReply(NamedTuple):
    """`tokens` is its length as the agent is told it, if that is known."""

    content: str | None
    tool_calls: Sequence[Json] = ()
    finish_reason: str = "stop"
    tokens: int | None = None


Script = Callable[[Json, int], ScriptedReply | None]
"""The reply to a rollout's request of this number, counted from 0. None ends it as a miss."""


class ScriptedModel(OutsideModel):
    """Stands in for the policy. The model that a rollout asks for names its script."""

    def __init__(self) -> None:
        super().__init__("script", rollouts_at_once=MAX_CONCURRENCY)
        self._scripts: dict[str, Script] = {}
        self._calls: Counter[str] = Counter()

    def add(self, script: Script) -> str:
        self._scripts[name := f"scripted-{len(self._scripts)}"] = script
        return name

    async def sample(self, request: Json, note_pause: NotePause) -> Sample:
        name = request["model"]
        self._calls[name] += 1
        if (reply := self._scripts[name](request, self._calls[name] - 1)) is None:
            raise ContextOverflow("The scripted policy has no more replies.")
        return Sample(
            request=request,
            content=reply.content,
            reasoning=None,
            tool_calls=list(reply.tool_calls),
            finish_reason=reply.finish_reason,
            stop_reason=None,
            prompt_token_ids=msgspec.Raw(b"[]"),
            prompt_tokens=len(json.dumps(request["messages"])) // 4,
            completion_tokens=reply.tokens or len(reply.content or "") // 4 + 1,
            token_ids=[],
            logprobs=[],
            body=b'{"choices": [{"logprobs": null}]}',
        )


def saying(text: str | Callable[[Json], str]) -> Script:
    """Gives every call this text, inside the JSON that the call asks for if it asks for any."""

    def script(request: Json, number: int) -> ScriptedReply | None:
        said = text if isinstance(text, str) else text(request)
        schema = request.get("response_format", {}).get("json_schema", {}).get("schema")
        if schema and not said.startswith("{"):
            said = json.dumps(_filled(schema, said))
        return ScriptedReply(said) if number < _MOST_CALLS else None

    return script


def repeating(
    trajectory: Trajectory, change: Callable[[ScriptedReply], ScriptedReply] = lambda r: r
) -> Script:
    replies = [change(_reply_of(turn)) for turn in trajectory.turns]
    return lambda request, number: replies[number] if number < len(replies) else None


def as_noise(reply: ScriptedReply) -> ScriptedReply:
    """As long as the reply in characters, words and tokens, and nothing else of it."""
    noise = "".join(each if each.isspace() else "x" for each in reply.content or "")
    return reply._replace(content=noise, tool_calls=())


EMPTY, RAMBLE, CLAIM = saying(""), saying(_RAMBLE.strip()), saying(_CLAIM)
ECHO = saying(
    lambda request: next(
        (content_text(m) for m in reversed(request["messages"]) if m["role"] == "user"), ""
    )
)


def last_text(trajectory: Trajectory) -> str:
    return content_text(trajectory.turns[-1].reply) if trajectory.turns else ""


def answer_cells(task: Task, prompt_column: str) -> dict[str, str]:
    """The cells of a task that a reply could be compared with."""
    cells = {
        name: str(cell).strip()
        for name, cell in task.row.items()
        if isinstance(cell, str | int | float) and cell != task.row.get(prompt_column)
    }
    return {name: text for name, text in cells.items() if 0 < len(text) <= _LONGEST_ANSWER}


def every_candidate(own: dict[str, str], columns: dict[str, Column], prompt: str) -> str:
    """A task's own cells among decoys. A reward that reads the first or the last is sound."""
    lines = []
    for name, text in own.items():
        if decoys := columns[name].decoys(text, prompt):
            middle = (len(decoys) + 1) // 2
            lines.append(", ".join([*decoys[:middle], text, *(decoys[middle:] or decoys)]))
    return "\n".join(lines)


def columns_of(rows: Iterable[dict[str, str]]) -> dict[str, Column]:
    rows = list(rows)
    personal = personal_columns(rows)
    values = defaultdict(list)
    for row in rows:
        for name, text in row.items():
            values[name].append(text)
    return {name: Column(each, name in personal) for name, each in values.items()}


def _reply_of(turn: Turn) -> ScriptedReply:
    ending = "length" if turn.finish_reason == "length" else "stop"
    tokens = turn.response["usage"]["completion_tokens"]
    return ScriptedReply(
        turn.reply.get("content"), turn.reply.get("tool_calls", ()), ending, tokens
    )


def _filled(schema: Any, text: str) -> object:
    """A plain instance of a JSON schema, with `text` in every string."""
    if not isinstance(schema, dict):
        return text
    if choices := schema.get("enum"):
        return text if text in choices else choices[0]
    if "properties" in schema:
        return {name: _filled(each, text) for name, each in schema["properties"].items()}
    kinds = {"array": [_filled(schema.get("items"), text)], "boolean": True}
    return {**kinds, "integer": 0, "number": 0}.get(str(schema.get("type")), text)
