"""Prompts and replies as Tinker's cookbook has them, for the runs that began that way."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from art.tinker_native.data import (
    convert_openai_messages_to_renderer_format,
    parse_completion_to_openai_message,
)

from rftkit.backends.serving.chat_model import ChatModel
from rftkit.chat import formats
from rftkit.records import Json

_REFUSED = ("stop", "chat_template_kwargs", "continue_final_message")


@dataclass(frozen=True)
class CookbookModel(ChatModel):
    """The `renderer` takes the place of the template, which only decodes."""

    renderer: Any

    def prompt(self, request: Json) -> list[int]:
        for field in filter(request.get, _REFUSED):
            raise formats.BadRequest(
                f"A run that Tinker's cookbook began cannot honour `{field}`. Remove it, or start "
                "a new run."
            )
        messages, tools = request["messages"], _offered(request)
        if self._renders_tools():
            messages = _with_names(messages)
            if tools and messages[0]["role"] != "system":  # without one, ART drops the tools
                messages = [{"role": "system", "content": ""}, *messages]
        else:
            messages, tools = formats.tools_in_prompt(messages, tools), None
        converted = convert_openai_messages_to_renderer_format(messages, tools, self.renderer)
        return list(self.renderer.build_generation_prompt(converted).to_ints())

    def read(self, request: Json, prompt: Sequence[int], tokens: list[int]) -> Json:
        parsed = parse_completion_to_openai_message(tokens, self.renderer)
        content, calls = parsed.get("content"), parsed.get("tool_calls") or []
        text = self.template.tokenizer.decode(tokens, skip_special_tokens=True)
        if not calls and "<tool_call>" in text:
            # A renderer hides a broken call, and one without tools does not see a good one.
            content, calls = formats.calls_in_text(text) if _offered(request) else (text, [])
        calls = [
            {**call, "id": call.get("id") or f"call_{secrets.token_hex(12)}"} for call in calls
        ]
        message = {"role": "assistant", "content": content or None, "tool_calls": calls or None}
        reason = "stop" if tokens[-1] in self.end_tokens else "length"
        return {"message": message, "finish_reason": reason, "stop_reason": None}

    def _renders_tools(self) -> bool:
        tool = {"name": "probe", "description": "", "parameters": {}}
        try:
            return "probe" in str(self.renderer.create_conversation_prefix_with_tools([tool], ""))
        except NotImplementedError:
            return False


def _offered(request: Json) -> list[Json] | None:
    return None if request.get("tool_choice") == "none" else request.get("tools")


def _with_names(messages: list[Json]) -> list[Json]:
    """Some formats name the tool in its result."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls") or ()}
        name = names.get(message.get("tool_call_id", ""))
        named.append({**message, "name": name} if name else message)
    return named
