"""A tokenizer's chat template with its chat format, which is found by trying the template."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import takewhile
from operator import eq
from typing import Any, Literal, get_args

from jinja2 import TemplateError

from rftkit.chat.families import FAMILIES, HERMES, THINKING
from rftkit.chat.formats import (
    AUTO,
    FALLBACK,
    FIRST_RELEASE,
    SECOND_RELEASE,
    BadRequest,
    ChatFormat,
    ThoughtPlace,
    Tools,
)
from rftkit.chat.messages import parsed_arguments
from rftkit.chat.parsing import ParsedReply, parse_reply
from rftkit.errors import UsageError
from rftkit.records import Json

_USER = {"role": "user", "content": "u"}
_ARGUMENTS = {"a": 1}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "d"}}}
_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "Dx", "parameters": _PARAMETERS}}
]
_CALL = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": _ARGUMENTS}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Rx", "tool_call_id": _CALL["id"], "name": "f"}
_TOOL_ROUND: list[Json] = [_USER, _CALLING, _RESULT]
# Enough to hold the marker that ends a prompt, even at one byte a token.
_TAIL_TOKENS = 40
_SHORT_LINE = 24
# What a template raises, by design or not, on messages that it was not written for.
_REFUSALS = (TemplateError, TypeError)


def chat_template_for(tokenizer: Any, name: str = AUTO) -> "ChatTemplate":
    """The template with the format of this name, or with the one that reads back its own calls."""
    if name == FIRST_RELEASE:
        native = ChatTemplate(tokenizer, ChatFormat(name, HERMES))
        return native if native.is_spelled_so() else native.but(in_prompt=True)
    if name == SECOND_RELEASE:
        name = AUTO
    families = FAMILIES.values() if name == AUTO else [FAMILIES[name]]
    source = str(tokenizer.chat_template)
    thinking = next((t for t in THINKING if t.open in source or t.close in source), None)
    tried = [ChatTemplate(tokenizer, ChatFormat(f.name, f, thinking=thinking)) for f in families]
    shows_tools = tried[0].shows_tools()
    if fitting := [each for each in tried if shows_tools and each.parses_back()]:
        # Families that share a parser differ in their white space.
        chosen = next((each for each in fitting if each.is_spelled_so()), fitting[0])
    elif name in (AUTO, FALLBACK.name):
        chosen = ChatTemplate(tokenizer, replace(FALLBACK, thinking=thinking))
    elif shows_tools:
        chosen = tried[0]
    else:
        raise UsageError(
            f"model_options.chat_format is {name}, but the chat template of "
            f"{tokenizer.name_or_path} has no place for tools and their results. Remove the "
            "setting, to have them written into the prompt."
        )
    places = (chosen.but(thought_in=place) for place in get_args(ThoughtPlace) if thinking)
    return next((each for each in places if each.shows_thoughts()), chosen)


class ChatTemplate:
    """Turns messages into token ids, and sampled ids into a reply, for one tokenizer."""

    def __init__(self, tokenizer: Any, chat_format: ChatFormat) -> None:
        self.tokenizer, self.format = tokenizer, chat_format
        # Every rollout of a group begins with the same prompt.
        self._encode = lru_cache(maxsize=64)(
            lambda text: tuple(tokenizer.encode(text, add_special_tokens=False))
        )
        self._count = lru_cache(maxsize=1024)(
            lambda text: len(tokenizer.encode(text, add_special_tokens=False))
        )

    def but(self, **changes: Any) -> "ChatTemplate":
        return ChatTemplate(self.tokenizer, replace(self.format, **changes))

    def prompt(
        self,
        messages: list[Json],
        tools: Tools,
        variables: Json | None = None,
        prefilled: bool = False,
    ) -> list[int]:
        """The token ids of a conversation. `variables` are its `chat_template_kwargs`.

        If it is `prefilled`, its last message is the start of the reply.
        """
        options = {"continue_final_message": prefilled, **(variables or {})}
        return self.encode(self.source(messages, tools, options, for_reply=not prefilled))

    def source(self, messages: list[Json], tools: Tools, variables: Json, for_reply: bool) -> str:
        """A conversation as the template writes it, with the start of a reply if `for_reply`."""
        messages, tools = self.format.template_inputs(messages, tools)
        if not self.takes_system:
            messages = _without_system(messages)
        try:
            return self._render(messages, tools, for_reply, **variables)
        except (*_REFUSALS, ValueError) as error:
            raise BadRequest(f"The model's chat template refused these messages: {error}") from None

    def encode(self, source: str) -> list[int]:
        return list(self._encode(source))

    def rough_length(self, source: str) -> int:
        """About how many tokens it has, and seldom fewer. Lines that come again cost no time."""
        lines = source.split("\n")
        # No token is shorter than a byte, so a short line is not worth a call of the tokenizer.
        counts = (
            self._count(line) if len(line) > _SHORT_LINE else len(line.encode()) for line in lines
        )
        return sum(counts) + len(lines)

    def text(self, tokens: Sequence[int]) -> str:
        """A reply's text, with no control tokens but those that mark its calls and thinking."""
        shown = [token for token in tokens if token not in self._hidden_tokens]
        return str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    def parse(self, prompt: Sequence[int], text: str, tools: Tools) -> ParsedReply:
        """The parts of the reply to a prompt. With no `tools`, nothing in it is a call."""
        thinking = self.format.thinking
        if thinking and self.thought_after(prompt) == "begun":
            text = thinking.open + text
        return parse_reply(self.format.family, thinking, text, tools)

    def thought_after(self, prompt: Sequence[int]) -> Literal["begun", "possible", "ruled out"]:
        """Whether the reply thinks first. Many templates open the thought, or close it empty."""
        if (thinking := self.format.thinking) is None:
            return "ruled out"
        tail = self.text(prompt[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(thinking.open):
            return "begun"
        # What closes a thought of gpt-oss also begins every reply.
        closed = tail.endswith(thinking.close) and not self.format.family.answer
        return "ruled out" if closed else "possible"

    def parses_back(self) -> bool:
        """Whether the template writes a call that this format reads back."""
        with suppress(*_REFUSALS):
            prompt = self._encode(self._render([_USER], _TOOLS))
            whole = self._encode(self._render([_USER, _CALLING], _TOOLS, False))
            start = common_length(prompt, whole)
            calls = self.parse(whole[:start], self.text(whole[start:]), _TOOLS).calls
            functions = [call["function"] for call in calls]
            return [(f["name"], parsed_arguments(f)) for f in functions] == [("f", _ARGUMENTS)]
        return False

    def is_spelled_so(self) -> bool:
        """Whether the template writes a call exactly as the family does, and shows its tools."""
        family, arguments = self.format.family, json.dumps(_ARGUMENTS)
        if style := family.arguments:
            arguments = f"{style.key.replace('KEY', 'a')}1{style.end}"
        call = family.opening + family.call.replace("NAME", "f").replace("ARGUMENTS", arguments)
        return self.shows(["Dx", call, "Rx"], _TOOL_ROUND, _TOOLS)

    def shows_tools(self) -> bool:
        return self.shows(["Dx", "Rx"], _TOOL_ROUND, _TOOLS)

    def shows_thoughts(self) -> bool:
        """Whether the thought before a call is in the prompt that follows the call's result."""
        messages: list[Json] = [_USER, {**_CALLING, "reasoning": "Tx"}, _RESULT]
        inputs = self.format.template_inputs(messages, _TOOLS)
        # A template that does not know parts may print the list of them.
        return self.shows(["Tx"], *inputs) and not self.shows(["'Tx'"], *inputs)

    def shows(self, texts: list[str], messages: list[Json], tools: Tools = None) -> bool:
        try:
            rendered = self._render(messages, tools)
        except _REFUSALS:
            return False
        return all(text in rendered for text in texts)

    @cached_property
    def takes_system(self) -> bool:
        return self.shows(["Sx"], [{"role": "system", "content": "Sx"}, _USER])

    def control_token_in(self, texts: Iterable[str]) -> str | None:
        """The first of this tokenizer's special tokens that one of the texts spells out."""
        found = (self._special_tokens.search(text) for text in texts)
        return next((each[0] for each in found if each), None)

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        spelled = [re.escape(token.content) for token in added if token.special]
        return re.compile("|".join(spelled) or "(?!)")

    @cached_property
    def _hidden_tokens(self) -> set[int]:
        """The control tokens that an agent would only echo into its next prompt."""
        thinking = self.format.thinking
        markers = self.format.family.markers + (thinking.open + thinking.close if thinking else "")
        added = self.tokenizer.added_tokens_decoder.items()
        return {id_ for id_, token in added if token.special and token.content not in markers}

    def _render(
        self, messages: list[Json], tools: Tools, for_reply: bool = True, /, **variables: Any
    ) -> str:
        options = {"tools": tools or None, "tokenize": False, "add_generation_prompt": for_reply}
        text: str = self.tokenizer.apply_chat_template(messages, **options, **variables)
        return text


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens the two begin with alike."""
    return sum(takewhile(bool, map(eq, one, other)))


def _without_system(messages: list[Json]) -> list[Json]:
    """For a template with no system role, the system message begins the user's."""
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, user, *rest = messages
    return [{"role": "user", "content": f"{system['content']}\n\n{user['content']}"}, *rest]
