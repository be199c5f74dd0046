"""A chat template that builds, in plain transformers, the prompts that training built."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from rftkit import hermes
from rftkit.backends.embedded.chat import BadRequest, ChatFormat
from rftkit.errors import RunError
from rftkit.store import Json

_Prompter = Callable[[list[Json], list[Json] | None], list[int]]

_TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _TOOL}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
_QUESTION: list[Json] = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
_ROUND: list[Json] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "r", "tool_call_id": _CALL["id"]},
]
_PROBES = [(_QUESTION, None), (_QUESTION[1:], _TOOLS), (_QUESTION + _ROUND, _TOOLS)]


def training_template(tokenizer: Any, embedded: bool) -> str | None:
    """None if the model's own template will do. `embedded` says whose server built the prompts.

    Each rewriting is tried against the code that training ran, so none is chosen by guesswork.
    """
    prompt: _Prompter = ChatFormat(tokenizer).prompt if embedded else partial(_relayed, tokenizer)
    expected = []
    for messages, tools in _PROBES:
        with suppress(BadRequest, TemplateError, TypeError):  # Then no agent trained on the like.
            expected.append((messages, tools, prompt(messages, tools)))
    for template in _candidates(tokenizer):
        with suppress(TemplateError, TypeError):
            if all(_ids(tokenizer, said, tools, template) == ids for said, tools, ids in expected):
                return template
    raise RunError(
        f"No chat template for {tokenizer.name_or_path} gives the prompts that it was trained on. "
        "Serve it with `rftkit serve`, which builds them as training did."
    )


def _relayed(tokenizer: Any, messages: list[Json], tools: list[Json] | None) -> list[int]:
    """Before any other server, the runtime writes tools out only if the template drops them."""
    if _ids(tokenizer, _QUESTION[1:], _TOOLS) == _ids(tokenizer, _QUESTION[1:], None):
        messages, tools = hermes.tools_in_prompt(messages, tools), None
    return _ids(tokenizer, messages, tools)


def _ids(tokenizer: Any, messages: Any, tools: Any, template: str | None = None) -> list[int]:
    text = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    return list(tokenizer.encode(text, add_special_tokens=False))


def _candidates(tokenizer: Any) -> Iterator[str | None]:
    yield None
    rewriting = Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
    before, _, after = hermes.tools_in_prompt([], [{}])[0]["content"].partition("{}")
    for tools_as_text, system_as_user in ((True, False), (False, True), (True, True)):
        settings = {
            "tools_as_text": tools_as_text,
            "system_as_user": system_as_user,
            "before_tools": before,
            "after_tools": after,
        }
        lines = [f"{{%- set rft_{key} = {json.dumps(v)} %}}\n" for key, v in settings.items()]
        yield "".join([*lines, rewriting, tokenizer.get_chat_template()])
