"""A run's settings for reading its agent's requests, and the warnings that they give."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rftkit.chat.formats import AUTO
from rftkit.records import Json
from rftkit.runtime.apis import Api, to_chat
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.apis.fields import remove_field
from rftkit.runtime.errors import unsupported
from rftkit_adapters import _chat_parts

Warn = Callable[[str], None]

PROMPT_FORMAT = 3
"""Format 1 is that of 0.1.0, which joined no messages and dropped some fields.

Format 2 is that of 0.2.0. It thought under `between_tools`, kept only the text of an MCP result,
and left the prompts to the servers of all backends but the embedded one.
"""
THINKING_FIELDS = ("reasoning_effort", "reasoning", "thinking", "output_config.effort")

_MOST_WARNINGS = 100
_LONGEST_NAME = 100
# A template is given these already, or they are arguments of `apply_chat_template` itself.
_NOT_VARIABLES = frozenset(
    {
        *("messages", "conversation", "tools", "documents", "chat_template", "self"),
        *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs"),
        *("padding", "truncation", "max_length", "return_tensors", "return_dict"),
        "return_assistant_tokens_mask",
    }
)


@dataclass(frozen=True, slots=True)
class RequestOptions:
    """How one run turns requests into prompts, which stays the same for its whole life.

    `chat_template_kwargs` are its defaults, and `fix_roles` allows `chat.role_fixes`. `ignored` has
    the fields that it cannot apply, by dotted name, each with the reason. `chat_format` is the name
    that its backend starts with.
    """

    chat_template_kwargs: Json = field(default_factory=dict)
    fix_roles: bool = True
    ignored: Mapping[str, str] = field(default_factory=dict)
    chat_format: str = AUTO
    prompt_format: int = PROMPT_FORMAT

    def parse(self, api: Api, body: Json, warn: Warn) -> ChatRequest:
        """Raises `ApiError` for a field that cannot be honoured."""
        for name, reason in self.ignored.items():
            if remove_field(body, name):
                warn(f"The request field `{name}` is ignored: {reason}")
        for name in api.FIELDS.check(body):
            warn(
                f"Unknown request field `{name[:_LONGEST_NAME]}`: it is ignored. If it should "
                "change the reply, the policy is trained without that."
            )
        request = api.parse(body)
        if problem := variable_name_problem(request.chat_template_kwargs):
            raise unsupported("chat_template_kwargs", f"{problem}.")
        return request

    def variables(self, request: ChatRequest) -> Json:
        """The chat template's variables for one call. A template ignores those that it lacks.

        An effort was chosen for the production model, so the run's setting wins over it.
        """
        thinks, level, fields = request.effort
        if self.prompt_format == 2 and to_chat.is_between_tools(fields.get("thinking")):
            thinks = True
        if thinks is False:
            level = None
        effort = _chat_parts.drop_none(enable_thinking=thinks, reasoning_effort=level)
        return {**effort, **self.chat_template_kwargs, **request.chat_template_kwargs}


def variable_name_problem(variables: Json) -> str | None:
    """What is wrong with these names for a chat template's variables, if anything."""
    for name in variables:
        if name in _NOT_VARIABLES or not (name.isascii() and name.isidentifier()):
            return f"`{name[:_LONGEST_NAME]}` cannot be set as a variable of a chat template"
    return None


def warn_once(warn: Warn | None = None) -> Warn:
    """Passes the first of each warning to `warn`, or to the log, up to a limit."""
    given: set[str] = set()
    say = warn or logging.getLogger("rftkit").warning

    def first_only(text: str) -> None:
        if text not in given and len(given) < _MOST_WARNINGS:
            given.add(text)
            say(text)

    return first_only
