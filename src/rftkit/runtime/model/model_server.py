"""Samples the reply to a chat request, making up for what the model server cannot do."""

from dataclasses import replace

from rftkit.chat import json_schema
from rftkit.chat.formats import FIRST_RELEASE, ChatFormat, as_text, one_call_each, unread_thinking
from rftkit.records import Json, SupervisedTurn, Transcript
from rftkit.runtime.apis import chat
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.errors import ContextOverflow, UpstreamRejected
from rftkit.runtime.model import tools
from rftkit.runtime.model.completions import assistant_message
from rftkit.runtime.model.samples import Sample
from rftkit.runtime.model.template_probe import TemplateProbe
from rftkit.runtime.model.upstream import Upstream
from rftkit.runtime.options import RequestOptions, Warn

_NOT_STRICT = (
    "A tool's `strict` is not enforced: the model's template has no place for tools, so the server "
    "never sees their schemas. Check a call's arguments in the agent."
)
_THINKING_IN_CONTENT = (
    "The model server leaves thinking in the reply's content, where a call that was only drafted "
    "may be run. Start vLLM with --reasoning-parser %s, or turn thinking off with "
    "model_options.chat_template_kwargs = { enable_thinking = false }."
)


class ModelServer:
    """An `Upstream`, with workarounds for its chat template and for vLLM's handling of schemas.

    One that `is_ours` shows the model its tools, and enforces a schema or says that it cannot.
    """

    def __init__(
        self,
        upstream: Upstream,
        mode: tools.ToolMode,
        is_ours: bool,
        options: RequestOptions,
        warn: Warn,
        chat_format: ChatFormat | None = None,
    ) -> None:
        self.upstream = upstream
        self._one_call = chat_format is not None and chat_format.family.separator is None
        # Our own servers apply the format themselves.
        self._format = None if is_ours else chat_format
        if mode == "auto" and (is_ours or chat_format):
            mode = "prompt" if self._format and self._format.in_prompt else "native"
        self._template = TemplateProbe(upstream, mode, options.chat_template_kwargs)
        self._is_ours, self._options, self._warn = is_ours, options, warn

    async def answer(
        self, request: ChatRequest, settings: Json, key: str | None = None
    ) -> tuple[Sample, Json]:
        """The sample, and the message that the agent gets. `settings` are model and sampling."""
        body = {**settings, **request.options}
        if variables := self._options.variables(request):
            body["chat_template_kwargs"] = variables
        messages = request.messages
        while True:
            try:
                return await self._answer(body, messages, key)
            except ContextOverflow:
                if not (request.truncate and (shorter := _without_oldest(messages))):
                    raise
                messages = shorter

    async def supervised_turns(self, transcript: Transcript, model: str) -> list[SupervisedTurn]:
        """The transcript's replies, each after the request that this server would get for it."""
        messages, turns = transcript.messages, []
        fields = {"tools": transcript.tools, **transcript.options}
        call = chat.parse({"messages": messages[:1], **fields})
        variables = self._options.variables(call)
        if self._one_call:
            messages = list(one_call_each(messages))
        plain = [{key: value for key, value in m.items() if key != "weight"} for m in messages]
        offered = {k: v for k, v in call.options.items() if k in ("tools", "tool_choice")}
        for at in replace(transcript, messages=messages).replies:
            body, in_prompt = await self._prepared({"model": model, **offered}, plain[:at])
            reply = as_text(plain[at]) if in_prompt else plain[at]
            turns.append(SupervisedTurn(body["messages"], body.get("tools"), variables, reply))
        return turns

    async def _prepared(self, body: Json, messages: list[Json]) -> tuple[Json, bool]:
        """The request as the template can take it, and whether its tools are now in the prompt."""
        body = {"model": body["model"], "messages": tools.without_broken_calls(messages), **body}
        if in_prompt := await self._template.drops_tools(body):
            body = tools.with_tools_in_prompt(body)
        return await self._template.fix_roles(body) if self._options.fix_roles else body, in_prompt

    async def _answer(
        self, body: Json, messages: list[Json], key: str | None
    ) -> tuple[Sample, Json]:
        offered = body.get("tools", [])
        choice = body.get("tool_choice", "auto") if "tools" in body else "none"
        one_call = body.get("parallel_tool_calls") is False
        body, in_prompt = await self._prepared(body, messages)
        if in_prompt and choice == "auto" and any(t["function"].get("strict") for t in offered):
            self._warn(_NOT_STRICT)
        if self._format:
            body = {**body, "messages": self._format.adapted(body["messages"])}
        parse_calls = in_prompt and choice != "none"
        if choice == "auto" and "response_format" in body and not self._is_ours:
            # vLLM holds the first token to the schema, which rules out a call. So the model first
            # samples without it, and is held to the schema only if it makes no call.
            free = {name: value for name, value in body.items() if name != "response_format"}
            sample = await self._sample(free, key and f"{key}/free")
            if "tool_calls" in (message := assistant_message(sample, parse_calls, one_call)):
                # Clients parse any text beside a call by the schema, and would fail on it.
                return sample, {**message, "content": None}
        sample = await self._sample(body, key)
        return sample, assistant_message(sample, parse_calls, one_call)

    async def _sample(self, body: Json, key: str | None) -> Sample:
        """If the server refuses the request, try it with only what a grammar can enforce."""
        dropped: set[str] = set()
        try:
            sample = await self.upstream.sample(body, key)
        except UpstreamRejected:
            if self._is_ours or (reduced := _enforceable(body, dropped)) == body:
                raise
            sample = await self.upstream.sample(reduced, key)
        if dropped:
            self._warn(json_schema.partly_enforced(dropped))
        may_parse = not self._is_ours and self._options.chat_format != FIRST_RELEASE
        if may_parse and not sample.reasoning and (parser := unread_thinking(sample.content)):
            self._warn(_THINKING_IN_CONTENT % parser)
        for warning in sample.warnings:
            self._warn(warning)
        return sample


def _enforceable(body: Json, dropped: set[str]) -> Json:
    def reduced(holder: Json, name: str) -> Json:
        if not isinstance(schema := holder.get(name), dict):
            return holder
        return {**holder, name: json_schema.enforceable(schema, dropped)}

    body = dict(body)
    if "json_schema" in (wanted := body.get("response_format", {})):
        schema = reduced(wanted["json_schema"], "schema")
        body["response_format"] = {**wanted, "json_schema": schema}
    if "tools" in body:
        body["tools"] = [
            {**tool, "function": reduced(tool["function"], "parameters")} for tool in body["tools"]
        ]
    return body


def _without_oldest(messages: list[Json]) -> list[Json] | None:
    """The messages less the oldest one and the results of its calls. System messages stay.

    None if that would take the latest message.
    """
    spoken = [n for n, message in enumerate(messages) if message["role"] not in ("system", "tool")]
    if len(spoken) < 2:
        return None
    instructions = [message for message in messages[: spoken[1]] if message["role"] == "system"]
    return [*instructions, *messages[spoken[1] :]]
