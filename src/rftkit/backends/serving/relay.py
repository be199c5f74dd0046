"""For a server that takes only messages: it renders the prompt, and we parse the ids it returns."""

import json
from typing import Any

from rftkit.backends.serving.chat_model import ChatModel
from rftkit.backends.serving.connection import Connection
from rftkit.backends.serving.loopback import ChatRoute
from rftkit.backends.serving.sampler import SamplingFailed
from rftkit.chat.formats import BadRequest, tools_in_prompt
from rftkit.chat.templates import common_length
from rftkit.errors import UsageError
from rftkit.records import Json

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}}
_FUNCTION = {"name": "f", "description": "Tries.", "parameters": _PARAMETERS}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
_USER = {"role": "user", "content": "Hi"}
_THOUGHT = {"reasoning": "Hm.", "reasoning_content": "Hm."}
TOOLS = [{"type": "function", "function": _FUNCTION}]
TOOL_ROUND: list[Json] = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": [_CALL], **_THOUGHT},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": "One"},
]
_SHOWN_TOKENS = 12


class ChatRelay(ChatRoute):
    def __init__(self, model: ChatModel, connection: Connection) -> None:
        super().__init__()
        self._model, self._connection = model, connection

    async def answer(self, body: Json, key: str | None) -> Json:
        reply: Json = await self._connection.call("chat/completions", self._for_the_server(body))
        choice, prompt = _choice_and_prompt(reply)
        if not (prompt and choice.get("token_ids")):
            return reply  # The runtime says what it lacks.
        read = self._model.read(body, prompt, choice["token_ids"])
        # The server's own grammar for a forced call need not be in the model's syntax.
        is_forced = body.get("tool_choice", "auto") not in ("auto", "none")
        if "tool_calls" in read["message"] or not is_forced or read["finish_reason"] == "length":
            choice["message"] = read["message"]
            if choice.get("finish_reason") == "tool_calls":  # It may have read a draft as a call.
                choice["finish_reason"] = read["finish_reason"]
        choice["stop_reason"] = read["stop_reason"]
        return reply

    async def require_our_prompts(self, name: str) -> None:
        """Refuse a server that renders the model `name` otherwise than its template does."""
        template = self._model.template
        for messages, tools in (([_USER], None), (TOOL_ROUND, TOOLS)):
            try:
                ours = template.prompt(messages, tools)
            except BadRequest:  # Then no backend could take such a conversation.
                continue
            if template.format.in_prompt:
                messages, tools = tools_in_prompt(messages, tools), None
            theirs = await self._prompt(name, template.format.adapted(messages), tools)
            if theirs != ours:
                at = common_length(ours, theirs)
                got, wanted = (
                    json.dumps(template.tokenizer.decode(each[at : at + _SHOWN_TOKENS]))
                    for each in (theirs, ours)
                )
                raise UsageError(
                    f"This backend's server writes {got} into a prompt where the chat template of "
                    f"{template.tokenizer.name_or_path} has {wanted}, so the model would be "
                    "trained on other prompts than it gets elsewhere. Use another model, or "
                    'backend.kind = "vllm".'
                )

    async def _prompt(self, name: str, messages: list[Json], tools: list[Json] | None) -> list[int]:
        request = {"model": name, "messages": messages, "max_tokens": 1, "logprobs": True}
        request["return_token_ids"] = True
        if tools:
            request["tools"] = tools
        try:
            reply = await self._connection.call("chat/completions", self._for_the_server(request))
        except SamplingFailed as error:
            raise UsageError(f"This backend's server failed on a first request: {error}") from None
        choice, prompt = _choice_and_prompt(reply)
        found = {
            "prompt_token_ids": prompt,
            "token_ids": choice.get("token_ids"),
            "logprobs": (choice.get("logprobs") or {}).get("content"),
        }
        if missing := [f"`{field}`" for field, value in found.items() if not value]:
            raise UsageError(
                f"This backend's server returns no {' and no '.join(missing)}. Training needs the "
                "token ids that were really sampled, so no rollout was run. Use another backend."
            )
        return prompt

    def _for_the_server(self, body: Json) -> Json:
        """ART's servers keep old thoughts in the prompt, unless they are told not to."""
        template = self._model.template
        if not template.format.thinking or "preserve_thinking" in template.tokenizer.chat_template:
            return body
        variables = {"preserve_thinking": False, **body.get("chat_template_kwargs", {})}
        return {**body, "chat_template_kwargs": variables}


def _choice_and_prompt(reply: Any) -> tuple[Json, list[int]]:
    if not isinstance(reply, dict) or not reply.get("choices"):
        return {}, []
    choice = reply["choices"][0]
    return choice, reply.get("prompt_token_ids") or choice.get("prompt_token_ids") or []
