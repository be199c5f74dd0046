"""A chat template that builds, in plain transformers, the prompts that training built."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from rftkit.chat import role_fixes
from rftkit.chat.formats import (
    AUTO,
    LEFT_TO_THE_SERVER,
    BadRequest,
    ChatFormat,
    for_template,
    tools_in_prompt,
)
from rftkit.chat.templates import chat_template_for
from rftkit.errors import RunError
from rftkit.records import Json
from rftkit.runtime.options import RequestOptions

TEMPLATES = Path(__file__).with_name("templates")

_PromptBuilder = Callable[[list[Json], list[Json] | None], list[int]]
_TEMPLATE_ERRORS = (BadRequest, TemplateError, TypeError)

_TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _TOOL}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
_OPENING: list[Json] = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
_TOOL_ROUND: list[Json] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "r", "tool_call_id": _CALL["id"]},
]
_DEVELOPER: list[Json] = [{"role": "developer", "content": "s"}, _OPENING[1]]
_PROBES = [
    (_OPENING, None),
    (_DEVELOPER, None),
    (_OPENING[1:], _TOOLS),
    (_OPENING + _TOOL_ROUND, _TOOLS),
]


def training_template(tokenizer: Any, is_ours: bool, requests: RequestOptions) -> str | None:
    """A Jinja template that gives training's prompts, or None if the model's own does.

    `is_ours` says whose server built them. Each candidate is tried against training's own code.
    """
    given, original = requests.chat_template_kwargs, tokenizer.get_chat_template()
    trained = chat_template_for(tokenizer, requests.chat_format)
    # With no format on record, the runtime asked the server what its template does with tools.
    is_known = is_ours or requests.chat_format not in (AUTO, *LEFT_TO_THE_SERVER)
    chat_format = trained.format if is_known else None
    server: _PromptBuilder = partial(trained.prompt, variables=given)
    if not is_ours:
        server = partial(_vllm_prompt, tokenizer, chat_format, given)
    needed = [fix for fix in role_fixes.ALL_FIXES if requests.fix_roles and _needs(server, fix)]
    # Our server writes tools out by itself. For another, the runtime does so first.
    writes_tools = not is_ours and (
        chat_format.in_prompt if chat_format else _drops_tools(tokenizer)
    )
    expected = []
    for messages, tools in _PROBES:
        read = _OPENING if messages is _DEVELOPER else messages  # as the runtime reads that role
        sent = (tools_in_prompt(read, tools), None) if writes_tools else (read, tools)
        with suppress(*_TEMPLATE_ERRORS):  # Then no agent trained on the like.
            expected.append((messages, tools, server(role_fixes.apply(sent[0], needed), sent[1])))

    defaults = "".join(
        _setting(k, f"{k} if {k} is defined else {_literal(v)}") for k, v in given.items()
    )
    for rewriter in _rewriters(chat_format, needed, is_ours):
        template = defaults + rewriter + original
        with suppress(*_TEMPLATE_ERRORS):
            if all(_ids(tokenizer, chat, tools, template) == ids for chat, tools, ids in expected):
                return None if template == original else template
    raise RunError(
        f"No chat template for {tokenizer.name_or_path} gives the prompts that it was trained on. "
        "Serve it with `rftkit serve`, which builds them as training did."
    )


def _needs(server: _PromptBuilder, join: str) -> bool:
    """Whether the runtime, trying the same probes on the model server, found `join` needed."""

    def tried(messages: list[Json]) -> list[int] | None:
        try:
            return server(messages, None)
        except _TEMPLATE_ERRORS:
            return None

    return role_fixes.is_needed(list(map(tried, role_fixes.probes(join))))


def _drops_tools(tokenizer: Any) -> bool:
    return _ids(tokenizer, _OPENING[1:], _TOOLS) == _ids(tokenizer, _OPENING[1:], None)


def _vllm_prompt(
    tokenizer: Any,
    chat_format: ChatFormat | None,
    variables: Json,
    messages: list[Json],
    tools: list[Json] | None,
) -> list[int]:
    messages = list(map(for_template, messages))
    messages = chat_format.adapted(messages) if chat_format else messages
    return _ids(tokenizer, messages, tools, None, **variables)


def _ids(
    tokenizer: Any, messages: Any, tools: Any, template: str | None = None, /, **variables: Any
) -> list[int]:
    options = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
    text = tokenizer.apply_chat_template(messages, tools=tools, **options, **variables)
    return list(tokenizer.encode(text, add_special_tokens=False))


def _literal(value: object) -> str:
    """JSON is Jinja too, but for null, which a config cannot hold."""
    return json.dumps(value, ensure_ascii=False)


def _setting(name: str, expression: str) -> str:
    return f"{{%- set {name} = {expression} %}}\n"


def _rewriters(chat_format: ChatFormat | None, fixes: list[str], is_ours: bool) -> Iterator[str]:
    """Each way to rewrite the messages that may be training's, beginning with the least."""
    thinking = chat_format and chat_format.thinking
    thought_in = chat_format.thought_in if chat_format else "field"
    if not fixes and thought_in == "field":
        yield ""
    before, _, after = tools_in_prompt([], [{}])[0]["content"].partition("{}")
    fixer = _step("role_fixes", fixes=fixes) if fixes else ""
    markers = [thinking.open, thinking.close] if thinking else []
    last = _step("last", thought_in=thought_in, thought_markers=markers)
    for tools in ("", _step("tools_as_text", before_tools=before, after_tools=after)):
        for system in ("", _step("system_as_user")):
            yield _step("first") + (fixer + tools if is_ours else tools + fixer) + system + last


def _step(name: str, **settings: object) -> str:
    lines = (_setting(f"rft_{key}", _literal(value)) for key, value in settings.items())
    return "".join(lines) + (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
