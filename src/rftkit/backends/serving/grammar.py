"""Holds a reply to a JSON schema or a tool call, by masking the tokens that would break it."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from rftkit.backends.serving.call_syntax import Rules
from rftkit.backends.serving.matchers import AfterThought, Compiled, StrictCalls
from rftkit.backends.serving.sampler import Matcher, Rule
from rftkit.chat.formats import BadRequest
from rftkit.chat.templates import ChatTemplate
from rftkit.records import Json

_ANY = {"parameters": {"type": "object"}}
_AFTER_THOUGHT = r"/\n{1,2}/?"
# vLLM prefers xgrammar, which reads Lark too and allows other tokens. This line sets a default,
# and both xgrammar and the converter that older releases put before it reject it.
_ONLY_LLGUIDANCE = '%llguidance {"no_forcing": false}\n'

# Gives the expression for a whole reply.
_Reply = Callable[[Rules], str]


class Grammars:
    """Compiles llguidance grammars for one model."""

    def __init__(self, template: ChatTemplate, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._template, self._end_tokens = template, end_tokens
        self._family, self._thinking = template.format.family, template.format.thinking
        self._size = max(vocabulary, len(template.tokenizer))
        spelled = self._family.markers + (self._thinking.open if self._thinking else "")
        added = template.tokenizer.get_added_vocab()
        self._marker_tokens = {
            text: id_ for text, id_ in added.items() if text.strip() and text in spelled
        }

    @property
    def markers(self) -> list[str]:
        """The texts after which a matcher's rule may change."""
        closing = [self._thinking.close] if self._thinking else []
        return [*closing, *self._family.spellings]

    def matcher(
        self, request: Json, prompt: Sequence[int], dropped: set[str] | None = None
    ) -> Matcher | None:
        """A fresh matcher for what this request demands of its reply, if it demands anything.

        The keywords of its schemas that cannot be enforced are added to `dropped`.
        """
        dropped = set() if dropped is None else dropped
        choice, functions = _tool_choice(request)
        schema = _response_schema(request)
        if request.get("continue_final_message") and (choice == "required" or schema):
            raise BadRequest("A prefilled reply cannot be held to tool_choice or response_format.")
        if choice == "required":
            return self._whole(lambda rules: rules.calls(functions, False), prompt, dropped)
        if not (schema or any(each.get("strict") for each in functions)):
            return None
        try:
            return self._optional_calls(request, prompt, functions, dropped)
        except BadRequest:
            # One tool that no grammar can describe must not fail calls that may never use it.
            functions = [self._enforceable_or_any(each, dropped) for each in functions]
            return self._optional_calls(request, prompt, functions, dropped)

    def only(self, text: str) -> Matcher:
        """A matcher that allows this text and no other."""
        rules = self._rules(set())
        return self._compiled(rules, rules.text(text))

    def _optional_calls(
        self, request: Json, prompt: Sequence[int], functions: list[Json], dropped: set[str]
    ) -> Matcher:
        """Calls or the JSON answer; with no schema for that, free text with strict calls in it."""
        several = request.get("parallel_tool_calls") is not False
        if schema := _response_schema(request):

            def calls_or_answer(rules: Rules) -> str:
                answer = f"{rules.text(self._family.answer)} {rules.json(schema)}"
                return f"({rules.calls(functions, several)} | {answer})" if functions else answer

            return self._whole(calls_or_answer, prompt, dropped)
        functions = [each if each.get("strict") else each | _ANY for each in functions]
        strict = self._strict_calls(functions, several, dropped)
        thought = self._template.thought_after(prompt)
        if self._thinking is None or thought == "ruled out":
            return strict
        first = None if thought == "begun" else strict.copy()
        return AfterThought(self._thinking, self._template.text, first, None, strict)

    def _strict_calls(self, functions: list[Json], several: bool, dropped: set[str]) -> StrictCalls:
        # Where no marker closes the calls, each opens anew, and text may stand between them.
        listed = several and bool(self._family.closing)

        @cache
        def unused(opening: str, written: str) -> Compiled | None:
            rules = self._rules(dropped)
            rest = rules.opened_calls(opening, functions, listed, written)
            return self._compiled(rules, rest) if rest else None

        def call_after(opening: str, written: str) -> Compiled | None:
            call = unused(opening, written)
            return call.copy() if call else None

        for opening in self._family.spellings:
            unused(opening, "")  # now, so that a schema is refused before anything is sampled
        return StrictCalls(self._family.spellings, call_after, self._template.text)

    def _whole(self, reply: _Reply, prompt: Sequence[int], dropped: set[str]) -> Matcher:
        """A matcher for all of a reply but its thinking, which is free, and cannot end it."""
        rules, thought = self._rules(dropped), self._template.thought_after(prompt)
        body = reply(rules)
        if self._thinking is None or thought == "ruled out":
            return self._compiled(rules, body)
        after = self._compiled(rules, body if self._family.answer else f"{_AFTER_THOUGHT} {body}")
        first = None
        if thought == "possible":
            first = self._compiled(rules, f"{rules.text(self._thinking.open)} | {body}")
        return AfterThought(self._thinking, self._template.text, first, self._unending, after)

    def _enforceable_or_any(self, function: Json, dropped: set[str]) -> Json:
        try:
            rules = self._rules(dropped)
            self._compiled(rules, rules.calls([function], False))
        except BadRequest:
            dropped.add(f"{function['name']}.parameters")
            return function | _ANY
        return function

    @cached_property
    def _ll_tokenizer(self) -> LLTokenizer:
        return from_tokenizer(self._template.tokenizer, self._size, sorted(self._end_tokens))

    @cached_property
    def _unending(self) -> bytes:
        """The mask that allows every token but those that end a reply."""
        allowed = (1 << self._size) - 1 - sum(1 << token for token in self._end_tokens)
        return allowed.to_bytes(-(-self._size // 32) * 4, "little")

    def _rules(self, dropped: set[str]) -> Rules:
        return Rules(self._family, self._marker_tokens, dropped)

    def _compiled(self, rules: Rules, start: str) -> Compiled:
        grammar = LLMatcher.grammar_from_lark(rules.grammar(start))
        matcher = LLMatcher(self._ll_tokenizer, grammar, log_level=0)
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise BadRequest(f"The schema in tools or response_format cannot be enforced: {reason}")
        # Left to itself, vLLM would end a grammar with only one of the tokens that end a reply.
        ends = ",".join(map(str, sorted(self._end_tokens)))
        return Compiled(matcher, Rule(_ONLY_LLGUIDANCE + rules.grammar(f"({start}) <[{ends}]>")))


def _tool_choice(request: Json) -> tuple[str, list[Json]]:
    """Whether a call is "required" or "auto", and the functions that it may name."""
    choice: Any = request.get("tool_choice") or "auto"
    functions = [tool["function"] for tool in request.get("tools") or ()]
    if choice in ("auto", "none"):
        return "auto", functions if choice == "auto" else []
    if choice != "required":
        functions = [f for f in functions if f["name"] == choice["function"]["name"]]
    if not functions:
        raise BadRequest("tool_choice asks for a tool that is not in tools.")
    return "required", functions


def _response_schema(request: Json) -> Json | None:
    wanted = request.get("response_format") or {}
    if wanted.get("type") not in ("json_object", "json_schema"):
        return None
    return wanted.get("json_schema", {}).get("schema") or {"type": "object"}
