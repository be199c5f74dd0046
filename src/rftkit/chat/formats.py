"""A model's chat format, and how to read a message whatever the format that wrote it.

Nothing here needs a tokenizer, so the gateway, the alarms and the dashboard can all use it.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from rftkit.chat import hermes
from rftkit.chat.families import ATTEMPTED_CALL, FAMILIES, HERMES, THINKING, Family, Thinking
from rftkit.chat.messages import calls_are_well_formed, content_text, parsed_arguments
from rftkit.records import Json

Tools = list[Json] | None
ThoughtPlace = Literal["field", "part", "content"]

AUTO = "auto"
NAMES = (AUTO, *FAMILIES)
FIRST_RELEASE = "0.1.0"
"""The format of the runs that 0.1.0 began: Hermes calls, and thinking left in the content."""
SECOND_RELEASE = "0.2.0"
"""That of the runs which 0.2.0 began without choosing one, as it did on ART's backends."""
LEFT_TO_THE_SERVER = (FIRST_RELEASE, SECOND_RELEASE)
"""Unless the embedded backend served these runs, another server rendered and parsed for them."""


class BadRequest(ValueError):
    """A request that the caller must change."""


@dataclass(frozen=True)
class ChatFormat:
    """How one model writes calls and thinking, and how its template is to be given them.

    `in_prompt` is the fallback for a template with no tool format that we know: tools, calls and
    results are written into the messages. `thought_in` is where the template looks for a thought.
    """

    name: str
    family: Family
    in_prompt: bool = False
    thinking: Thinking | None = None
    thought_in: ThoughtPlace = "field"

    def __str__(self) -> str:
        calls = f"{self.family.name}, by the model's own template"
        if self.in_prompt:
            calls = f"{self.family.name}, with tools written into the prompt as text"
        if self.name == FIRST_RELEASE:
            calls += ", as when rftkit 0.1.0 began this run"
        elif self.in_prompt:
            calls += ", since the model's template writes calls in no way that rftkit knows"
        thinks = f" Thinking begins with {self.thinking.open}." if self.thinking else ""
        return f"Chat format: {calls}.{thinks}"

    def template_inputs(self, messages: list[Json], tools: Tools) -> tuple[list[Json], Tools]:
        """OpenAI's messages and tools, as the model's template is to get them."""
        if self.in_prompt:
            return self.adapted(hermes.tools_in_prompt(messages, tools)), None
        return self.adapted(list(map(for_template, messages))), tools

    def adapted(self, messages: list[Json]) -> list[Json]:
        """The changes that a model server would not make by itself, still in OpenAI's form."""
        if self.family.separator is None:
            messages = list(one_call_each(messages))
        if self.family.short_ids:
            messages = list(map(_with_short_ids, messages))
        return list(map(self._with_thought, messages))

    def _with_thought(self, message: Json) -> Json:
        thought = message.get("reasoning") or message.get("reasoning_content")
        if not (self.thinking and thought):
            return message
        text = content_text(message)
        rest = {key: value for key, value in message.items() if not key.startswith("reasoning")}
        if self.thought_in == "part":
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
            return {**rest, "content": parts}
        if self.thought_in == "content":
            written = f"{self.thinking.open}\n{thought}\n{self.thinking.close}\n{text}"
            return {**rest, "content": written}
        if self.family.answer and message.get("tool_calls") and text:
            thought, text = f"{thought}\n{text}", ""  # gpt-oss has room for only one of them
        fields = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), thought)
        return {**rest, **fields, "content": text}


FALLBACK = ChatFormat(HERMES.name, HERMES, in_prompt=True)

# The fallback's own functions, for those that write or meet tools as text.
tools_in_prompt = hermes.tools_in_prompt
as_text = hermes.as_text
calls_in_text = hermes.parse_tool_calls


def lists_tools(message: Json) -> bool:
    """Whether tools were written into this system message."""
    return "<tools>" in content_text(message)


def split_results(message: Json) -> tuple[list[str], str]:
    """The tool results that a message is, or begins with as text, and the rest of its text."""
    text = content_text(message)
    if message["role"] == "tool":
        return [text], ""
    results, position = [], 0
    while message["role"] == "user" and (result := hermes.RESULT.match(text, position)):
        results.append(result[1])
        position = result.end()
    return results, text[position:]


def has_malformed_call(message: Json) -> bool:
    """Whether an assistant message tried to call a tool in a way that no agent could run."""
    rest, _ = calls_in_text(content_text(message))
    # Llama's calls are bare JSON, which is also a fair answer where no tool was offered.
    is_attempt = ATTEMPTED_CALL.search(rest or "") and not parsed_arguments({"arguments": rest})
    return bool(is_attempt) or not calls_are_well_formed(message)


def unread_thinking(content: str | None) -> str | None:
    """If a server has left a thought in a reply's content, the vLLM parser that would read it."""
    return next((each.vllm_parser for each in THINKING if each.close in (content or "")), None)


def for_template(message: Json) -> Json:
    """A message as templates expect it: content as text, and a call's arguments as an object."""
    if not calls_are_well_formed(message):
        return as_text(message)
    message = {**message, "content": content_text(message)}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [{**call, "function": _parsed(call["function"])} for call in calls]
    return message


def _parsed(function: Json) -> Json:
    return {**function, "arguments": parsed_arguments(function)}


def one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Parallel calls as a message each, before its result. Some templates drop all but one."""
    waiting: list[Json] = []
    for message in messages:
        if message["role"] == "tool" and waiting:
            ids = [each["tool_calls"][0].get("id") for each in waiting]
            wanted = message.get("tool_call_id")
            yield waiting.pop(ids.index(wanted) if wanted in ids else 0)
        else:
            yield from waiting
            waiting = []
        if len(calls := message.get("tool_calls") or []) > 1:
            bare = {key: message[key] for key in ("role", "weight") if key in message}
            later = [{**bare, "content": "", "tool_calls": [call]} for call in calls[1:]]
            waiting = [{**message, "tool_calls": calls[:1]}, *later]
        else:
            yield message
    yield from waiting


def _with_short_ids(message: Json) -> Json:
    def short(id_: str) -> str:
        fits = re.fullmatch(r"[a-zA-Z0-9]{9}", id_)
        return id_ if fits else hashlib.sha256(id_.encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id") or "")}
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**c, "id": short(c.get("id") or "")} for c in calls]}
    return message
