"""What a model server's chat template does with messages and tools, found by asking the server."""

import asyncio
import logging

from rftkit.chat import role_fixes
from rftkit.records import Json
from rftkit.runtime.errors import ContextOverflow, UpstreamRejected
from rftkit.runtime.model import tools
from rftkit.runtime.model.upstream import Upstream

_log = logging.getLogger(__name__)
_PROBE_MESSAGES = [{"role": "user", "content": "Hi"}]
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Tries.",
        "parameters": {"type": "object", "properties": {}},
    },
}


class TemplateProbe:
    """Tries small conversations on the server, each once, when a request first depends on it."""

    def __init__(self, upstream: Upstream, mode: tools.ToolMode, variables: Json) -> None:
        self._upstream = upstream
        self._variables = {"chat_template_kwargs": variables} if variables else {}
        self._shows_tools = None if mode == "auto" else mode == "native"
        self._needs: dict[str, bool] = {}
        self._tools_lock, self._fixes_lock = asyncio.Lock(), asyncio.Lock()

    async def drops_tools(self, request: Json) -> bool:
        """Whether `request` uses tools that have to be written into its messages."""
        if self._shows_tools or not tools.uses_tools(request):
            return False
        async with self._tools_lock:
            if self._shows_tools is None:
                self._shows_tools = await self._probe_tools(request["model"])
                if not self._shows_tools:
                    _log.info("The model's chat template has no tools, so they go in the prompt.")
        return not self._shows_tools

    async def fix_roles(self, request: Json) -> Json:
        """`request` with the role fixes without which the template would lose a message."""
        fixes = role_fixes.worth_trying(request["messages"])
        for fix in fixes:
            if fix not in self._needs:
                async with self._fixes_lock:
                    if fix not in self._needs:
                        self._needs[fix] = await self._probe_fix(request["model"], fix)
        needed = [fix for fix in fixes if self._needs[fix]]
        request = {**request, "messages": role_fixes.apply(request["messages"], needed)}
        # A system message that becomes a user's meets the next, which calls for more fixes.
        return await self.fix_roles(request) if needed and len(fixes) == 1 else request

    async def _probe_tools(self, model: str) -> bool:
        bare = {"model": model, "messages": _PROBE_MESSAGES, **self._variables}
        with_tool = {**bare, "tools": [_PROBE_TOOL]}
        ids = await self._upstream.tokenize(bare)
        if ids and (tool_ids := await self._upstream.tokenize(with_tool)):
            return ids != tool_ids
        # With "auto", a vLLM that has no tool parser would refuse the request.
        return await self._sampled(bare) != await self._sampled(with_tool | {"tool_choice": "none"})

    async def _probe_fix(self, model: str, fix: str) -> bool:
        try:
            prompts = [await self._prompt(model, probe) for probe in role_fixes.probes(fix)]
        except ContextOverflow:
            return False  # A window too small for the probe says nothing of the template.
        return role_fixes.is_needed(prompts)

    async def _prompt(self, model: str, messages: list[Json]) -> object:
        """The prompt that the server builds, or None if it refuses."""
        request = {"model": model, "messages": messages, **self._variables}
        try:
            return await self._upstream.tokenize(request) or await self._sampled(request)
        except UpstreamRejected:
            return None

    async def _sampled(self, request: Json) -> bytes:
        return bytes((await self._upstream.sample({**request, "max_tokens": 1})).prompt_token_ids)
