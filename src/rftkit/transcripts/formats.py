"""Turns one row of a file into a transcript, whichever API's form it is in.

Rows go through the gateway's own translations. So a transcript has the messages that the same
conversation would have in a rollout, and so the same prompt.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import orjson
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from rftkit.chat.tool_results import reads_as_failure
from rftkit.records import Json, Transcript
from rftkit.runtime.apis import Api, chat, messages, responses
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.errors import ApiError
from rftkit.runtime.options import RequestOptions
from rftkit.sources.rows import within_limits
from rftkit.tasks.splits import digest_of
from rftkit.transcripts.replies import Faults, mask_faulty
from rftkit_adapters._request_reader import Refusal

# Every API that has these spells them alike. The others are translated.
_SWITCHES = ("chat_template_kwargs", "reasoning_effort", "thinking")
_CONSTRAINTS = ("response_format", "tool_choice", "parallel_tool_calls", "stop")
PROMPT_OPTIONS = (*_SWITCHES, "output_config", *_CONSTRAINTS)
"""The fields of a chat request, beside its messages and tools, that shape its prompt or reply."""

_REWARD: TypeAdapter[float | None] = TypeAdapter(FiniteFloat | None)
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
FIELDS = {
    "chat": ("messages", "tools", "functions", *PROMPT_OPTIONS),
    "messages": (
        *("system", "messages", "tools", "tool_choice", "stop_sequences"),
        *("output_config", "output_format", *_SWITCHES),
    ),
    "converse": (
        *("system", "messages", "toolConfig", "inferenceConfig", "outputConfig"),
        *("additionalModelRequestFields", *_SWITCHES),
    ),
    "responses": (
        *("input", "instructions", "previous_response_id", "conversation", "prompt", "reasoning"),
        *("tools", "tool_choice", "parallel_tool_calls", "text", "chat_template_kwargs"),
    ),
}
"""The fields that are read of a request, in each API."""

_APIS: dict[str, Api] = {"chat": chat, "responses": responses}
# Without a message after it, Anthropic's last reply would be read as the start of one.
_NEXT = {"role": "user", "content": "."}
_NOTHING_LEFT = {
    "unfinished": "its reply was cut off, refused or not finished",
    "malformed": "a tool call has no name, or arguments that are not a JSON object",
    "not_offered": "it calls a tool that is not among its `tools`",
    "failed": "its tool calls failed, and it has no other reply",
    "empty": "the assistant's replies are empty",
}


Mend = Callable[[list[Json]], list[Json]]
"""Changes a conversation after it is translated, and before it is named or judged."""


def from_row(row: Json, faults: Faults, mend: Mend) -> Transcript:
    """Raises `ValueError` with the reason, if the row is not a conversation with a reply to learn.

    Replies that stay as history for a fault of theirs are counted in `faults`.
    """
    transcript, found = parse_row(row, mend)
    faults.update(found)
    if not transcript.replies:
        raise ValueError(why_nothing_is_left(found))
    return transcript


def why_nothing_is_left(faults: Faults) -> str:
    reasons = (_NOTHING_LEFT[fault] for fault in faults)
    return next(reasons, "it has no assistant reply to learn from")


def parse_row(row: Json, mend: Mend = list) -> tuple[Transcript, Faults]:
    """The row's conversation, which may have no reply left to learn, and its replies' faults."""
    within_limits(row)
    conversation, tools, options = as_chat(row, api_of(row))
    with refusals_as_reasons():
        RequestOptions().parse(
            chat, {"messages": [_NEXT], "tools": tools, **options}, lambda _: None
        )
    given = (message for message in row["messages"] if message["role"] == "assistant")
    ours = (message for message in conversation if message["role"] == "assistant")
    for original, message in zip(given, ours, strict=True):
        if original.get("weight") == 0:
            message["weight"] = 0
    conversation = mend(conversation)
    id_ = _id_of(row) or digest_of([conversation, tools])
    conversation, faults = mask_faulty(conversation, tools)
    model = row["model"] if isinstance(row.get("model"), str) else ""
    reward = reward_in(row.get("reward"))
    return Transcript(id_, conversation, tools, reward, options, model), faults


def _word_failures(given: list[Json], conversation: list[Json]) -> None:
    """Some frameworks save a flag on a tool's message. It becomes text, as Anthropic's does."""
    theirs = (message for message in given if message["role"] == "tool")
    ours = (message for message in conversation if message["role"] == "tool")
    for original, message in zip(theirs, ours, strict=False):
        is_flagged = original.get("is_error") or original.get("status") in ("error", "failed")
        if is_flagged and not reads_as_failure(message["content"]):
            message["content"] = f"Error: {message['content']}"


def to_line(transcript: Transcript) -> bytes:
    """The transcript as a line of OpenAI's fine-tuning format, which `from_row` reads back."""
    row: Json = {"id": transcript.id, "messages": transcript.messages}
    if transcript.tools:
        row["tools"] = transcript.tools
    if transcript.reward is not None:
        row["reward"] = transcript.reward
    if transcript.model:
        row["model"] = transcript.model
    return orjson.dumps(row | transcript.options, option=orjson.OPT_APPEND_NEWLINE)


def as_chat(row: Json, form: str) -> tuple[list[Json], list[Json], Json]:
    """The messages, tools and options of a row whose `form` is one of those in `FIELDS`."""
    api = _APIS.get(form, messages)
    body = {key: row.get(key) for key in FIELDS[form]}
    with refusals_as_reasons():
        if form == "converse":
            # Only now, as it imports OpenAI's client, which would delay every run's start.
            from rftkit_adapters._converse import to_messages

            body = to_messages(body)
        api.FIELDS.check(body)
        if form == "responses":
            request = api.parse(body)
            return request.messages, request.options.get("tools", []), options_of(body, request)
        request = api.parse({**body, "messages": [*(body.get("messages") or ()), _NEXT]})
    conversation = request.messages[:-1]
    _word_failures(row["messages"], conversation)
    return conversation, request.options.get("tools", []), options_of(body, request)


def options_of(body: Json, request: ChatRequest) -> Json:
    """The `PROMPT_OPTIONS` of a body in any API's form, given the `request` that was made of it."""
    options = {name: body.get(name) for name in _SWITCHES}
    if effort := (body.get("output_config") or {}).get("effort"):
        options["output_config"] = {"effort": effort}
    options |= {name: request.options.get(name) for name in _CONSTRAINTS}
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def refusals_as_reasons() -> Iterator[None]:
    """Makes what the gateway would refuse a `ValueError` that completes "skipped, as"."""
    try:
        yield
    except (ApiError, Refusal) as error:
        raise ValueError(str(error).rstrip(".").replace(" in a rollout", "")) from None


def api_of(row: Json) -> str:
    """Whether a row's messages are in the form of "chat", "messages" or "converse"."""
    contents = [row.get("system"), *(message.get("content") for message in row["messages"])]
    blocks = [b for each in contents if isinstance(each, list) for b in each if isinstance(b, dict)]
    tools = row["tools"] if isinstance(row.get("tools"), list) else []
    if row.get("toolConfig") or (blocks and not any(block.get("type") for block in blocks)):
        return "converse"
    is_anthropics = (
        row.get("system")
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
        or any(isinstance(tool, dict) and "input_schema" in tool for tool in tools)
    )
    return "messages" if is_anthropics else "chat"


def parsed(row: Json, key: str) -> Any:
    """Data sets often keep a field as text, since its shape varies."""
    if not isinstance(value := row.get(key), str):
        return value
    try:
        return json.loads(value or "null")
    except (ValueError, RecursionError):
        raise ValueError(f"its `{key}` is text that is not JSON") from None


def _id_of(row: Json) -> str:
    return str(row["id"]) if isinstance(row.get("id"), str | int) else ""


def reward_in(reward: Any) -> float | None:
    try:
        return _REWARD.validate_python(reward)
    except ValidationError:
        raise ValueError(f"its `reward` is {str(reward)[:20]!r}, and must be a number") from None
