"""Holds a reply to a JSON schema or a tool call, by masking the tokens that would break it."""

import json
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from rftkit.backends.embedded.chat import CALL_TAGS, BadRequest
from rftkit.store import Json

# With free white space a weak model can spend its whole budget on it. This spacing is also that of
# a call in the history, so the next prompt continues the sampled tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, end_tokens

    def matcher(self, request: Json) -> LLMatcher | None:
        """A fresh matcher for what this request demands of its reply, if it demands anything."""
        grammar = self._tool_grammar(request) or _format_grammar(request)
        if grammar is None:
            return None
        matcher = LLMatcher(self._trie, LLMatcher.grammar_from_lark(grammar), log_level=0)
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise BadRequest(f"The schema in tools or response_format cannot be enforced: {reason}")
        return matcher

    @cached_property
    def _trie(self) -> LLTokenizer:
        size = max(self._vocabulary, len(self._tokenizer))
        return from_tokenizer(self._tokenizer, size, sorted(self._end_tokens))

    def _tool_grammar(self, request: Json) -> str | None:
        choice = request.get("tool_choice")
        if choice in (None, "auto", "none"):
            return None
        functions = [tool["function"] for tool in request.get("tools") or ()]
        if choice != "required":
            functions = [f for f in functions if f["name"] == choice["function"]["name"]]
        if not functions:
            raise BadRequest("tool_choice asks for a tool that is not in tools.")
        calls = " | ".join(
            _literal(f'\n{{"name": {json.dumps(function["name"])}, "arguments": ')
            + _json({"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)})
            for function in functions
        )
        opening, closing = map(self._tag, CALL_TAGS)
        return f'start: {opening} ({calls}) "}}\\n" {closing}'

    def _tag(self, text: str) -> str:
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return f"<[{tokens[0]}]>" if len(tokens) == 1 else _literal(text)


_NO_ARGUMENTS = {"additionalProperties": False}


def _format_grammar(request: Json) -> str | None:
    wanted = request.get("response_format") or {}
    if wanted.get("type") not in ("json_object", "json_schema"):
        return None
    return "start: " + _json(wanted.get("json_schema", {}).get("schema") or {"type": "object"})


def _json(schema: Json) -> str:
    return f" %json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def _literal(text: str) -> str:
    return json.dumps(text)
