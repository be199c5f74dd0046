"""A connection to an MCP server, through which only the permitted tools can be called."""

import asyncio
import json
import os
import shlex
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rftkit.errors import UsageError
from rftkit.keys import read_key, without_key, without_our_keys, without_url_secrets
from rftkit.records import Json
from rftkit.sdk.outages import exception_chain, is_outage
from rftkit.tasks.settings import TaskSettings

try:
    import httpx2
    from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
    from mcp.client.streamable_http import streamable_http_client
except ImportError:
    raise UsageError("An MCP server needs mcp 2. Run: pip install 'rftkit[mcp]'") from None

MAX_TOOLS = 128
MAX_RESULT_CHARS = 8_000
_MAX_PAGES = 100
_SHOWN_LOG_BYTES = 600
# The client's words for an HTTP error. It gives them the codes of a server's own refusals.
_HTTP_FAILURES = ("Server returned an error response", "Session terminated", "Not Found")
_SERVERS_FAILURES = (types.INTERNAL_ERROR, types.PARSE_ERROR)


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a call gave, as text for a model. A failed one begins with "Error"."""

    text: str
    failed: bool = False

    @classmethod
    def error(cls, text: str) -> "ToolResult":
        return cls(text if text.startswith("Error") else f"Error: {text}", failed=True)


class Toolbox:
    """The permitted tools of `tasks.mcp`. A connection that breaks is made again by the next call.

    `tools` are their definitions by name, in OpenAI's form. `withheld` names the server's others.
    With `text_only`, results are written as for the runs that 0.2.0 began.
    """

    def __init__(self, settings: TaskSettings, root: Path, text_only: bool = False) -> None:
        self._settings, self._root, self._text_only = settings, root, text_only
        self._url, self._command = settings.mcp_url, settings.mcp_command
        self._name = without_url_secrets(self._url or shlex.join(self._command))
        self._key = read_key(settings.mcp_key_env) if settings.mcp_key_env else None
        self._connection: tuple[asyncio.Task[None], asyncio.Future[Client]] | None = None
        self._open: set[asyncio.Task[None]] = set()
        self._last_words = ""
        self.tools: dict[str, Json] = {}
        self.withheld: list[str] = []
        self.instructions = ""

    async def __aenter__(self) -> "Toolbox":
        if self._key == "":
            raise UsageError(f"The MCP server needs a key. Set {self._settings.mcp_key_env}.")
        try:
            self._permit(await self._list_tools())
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        for keeper in self._open:
            keeper.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)

    async def call(self, name: str, arguments: object) -> ToolResult:
        """Run a tool. The caller's mistakes are results, and an outage is a `ConnectionError`."""
        if name not in self.tools:
            return ToolResult.error(f"there is no tool {name!r:.80}. Use {', '.join(self.tools)}.")
        if not isinstance(arguments, dict):
            return ToolResult.error("the arguments must be a JSON object.")
        try:
            # What cannot be sent would break the connection that other calls share.
            types.CallToolRequestParams(name=name, arguments=arguments).model_dump_json()
        except ValueError:
            return ToolResult.error("the arguments must be valid Unicode, and not deeply nested.")
        keeper = None
        try:
            keeper, client = await self._connected()
            result = await client.call_tool(name, arguments)
        except Exception as error:
            if keeper and _is_the_callers_mistake(error):
                return ToolResult.error(without_our_keys(str(error))[:MAX_RESULT_CHARS])
            if keeper and _is_disconnected(error):
                self._disconnect(keeper)
            problem = self._explain(error)
            raise ConnectionError(f"The MCP server failed to run {name}: {problem}") from None
        text = _result_text(result, self._text_only)
        return ToolResult.error(text) if result.is_error else ToolResult(text)

    async def _list_tools(self) -> list[types.Tool]:
        listed, cursor = [], None
        try:
            _, client = await self._connected()
            self.instructions = (client.instructions or "")[:MAX_RESULT_CHARS]
            for _ in range(_MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                listed += page.tools
                if not (cursor := page.next_cursor):
                    return listed
        except Exception as error:
            fix = "Check its URL, which often ends in /mcp, and any key (tasks.mcp_key_env)."
            if not self._url:
                fix = "Give a command that serves MCP over stdio, or a URL with its http(s)://."
            problem = f"Cannot use the MCP server {self._name}: {self._explain(error)}."
            raise UsageError(f"{problem} {fix}") from None
        raise UsageError(f"The MCP server {self._name} lists over {_MAX_PAGES} pages of tools.")

    def _permit(self, listed: list[types.Tool]) -> None:
        offered = {tool.name: tool for tool in listed}
        read_only = [t.name for t in listed if t.annotations and t.annotations.read_only_hint]
        names, known = self._settings.mcp_tools or read_only, ", ".join(list(offered)[:50])
        how = "in tasks.mcp_tools, or with --mcp-tool"
        if not offered:
            raise UsageError(f"The MCP server {self._name} has no tools.")
        if unknown := [name for name in names if name not in offered]:
            raise UsageError(f"The MCP server has no tool {unknown[0]!r}. Its tools are: {known}.")
        if not names:
            raise UsageError(
                f"None of the MCP server's tools is marked read-only: {known}. List those that "
                f"are safe to call many times {how}."
            )
        if len(names) > MAX_TOOLS:
            raise UsageError(f"{len(names)} tools are too many. List at most {MAX_TOOLS} {how}.")
        self.tools = {name: _definition(offered[name]) for name in names}
        self.withheld = [name for name in offered if name not in self.tools]

    async def _connected(self) -> tuple[asyncio.Task[None], Client]:
        if self._connection is None or self._connection[0].done():
            ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
            self._connection = keeper, _ = asyncio.create_task(self._keep_open(ready)), ready
            self._open.add(keeper)
            keeper.add_done_callback(self._closed)
        keeper, ready = self._connection
        either: list[asyncio.Future[Any]] = [keeper, ready]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            raise ConnectionError if keeper.cancelled() else keeper.exception() or ConnectionError
        return keeper, ready.result()

    def _disconnect(self, keeper: asyncio.Task[None]) -> None:
        if self._connection and self._connection[0] is keeper:
            self._connection = None
            keeper.cancel()

    def _closed(self, keeper: asyncio.Task[None]) -> None:
        self._open.discard(keeper)
        if not keeper.cancelled():
            keeper.exception()  # Its callers report the failure, so asyncio need not log it.

    async def _keep_open(self, ready: asyncio.Future[Client]) -> None:
        """Holds a connection in a task of its own, since a client that fails cancels its task."""
        self._last_words = ""
        async with self._over_http() if self._url else self._over_stdio() as client:
            ready.set_result(client)
            await asyncio.Event().wait()

    @asynccontextmanager
    async def _over_http(self) -> AsyncIterator[Client]:
        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self._last_words = f" (HTTP {response.status_code})" * response.is_error

        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        async with httpx2.AsyncClient(
            headers=headers, timeout=None, event_hooks={"response": [note]}
        ) as http:
            transport = streamable_http_client(str(self._url), http_client=http)
            async with Client(transport, read_timeout_seconds=self._settings.timeout) as client:
                yield client

    @asynccontextmanager
    async def _over_stdio(self) -> AsyncIterator[Client]:
        program, *arguments = self._command
        server = StdioServerParameters(
            command=program, args=arguments, cwd=self._root, env=dict(os.environ)
        )
        # Servers log each call, which would bury the run's own progress.
        with tempfile.TemporaryFile("a+") as log:
            try:
                transport = stdio_client(server, errlog=log)
                async with Client(transport, read_timeout_seconds=self._settings.timeout) as client:
                    yield client
            except Exception:
                start = max(0, os.fstat(log.fileno()).st_size - _SHOWN_LOG_BYTES)
                said = os.pread(log.fileno(), _SHOWN_LOG_BYTES, start).decode(errors="replace")
                self._last_words = said.strip() and f". Its standard error ended: {said.strip()}"
                raise

    def _explain(self, error: Exception) -> str:
        cause = next(e for e in exception_chain(error) if not hasattr(e, "exceptions"))
        text = f"{str(cause).rstrip('.') or type(cause).__name__}{self._last_words}"
        return without_key(without_url_secrets(text), self._key)


def _is_disconnected(error: Exception) -> bool:
    """Whether the session is lost. After a slow call or a 429 it still serves the other calls."""
    if isinstance(error, MCPError):
        return error.code == types.CONNECTION_CLOSED or error.message == "Session terminated"
    return is_outage(error)


def _definition(tool: types.Tool) -> Json:
    described = {"name": tool.name, "description": tool.description or ""}
    return {"type": "function", "function": {**described, "parameters": tool.input_schema}}


def _is_the_callers_mistake(error: Exception) -> bool:
    """Whether the server understood the call and refused it, as opposed to failing itself."""
    if not isinstance(error, MCPError) or is_outage(error):
        return False
    return error.message not in _HTTP_FAILURES and error.code not in _SERVERS_FAILURES


def _result_text(result: types.CallToolResult, text_only: bool) -> str:
    parts = [_part_text(part, text_only) for part in result.content]
    data = result.structured_content
    if data is not None and not (parts and (text_only or _is_spelled_out(data, parts))):
        parts.append(json.dumps(data, ensure_ascii=False))
    # A server that we start has our environment, and a result goes into prompts and exports.
    text = without_our_keys("\n".join(parts))
    over = len(text) - MAX_RESULT_CHARS
    return f"{text[:MAX_RESULT_CHARS]}\n[{over:,} more characters left out]" if over > 0 else text


def _part_text(part: types.ContentBlock, text_only: bool) -> str:
    if isinstance(part, types.TextContent):
        return part.text
    if isinstance(part, types.ResourceLink) and not text_only:
        described = f": {part.description}" if part.description else ""
        return f"[{part.title or part.name}]({part.uri}){described}"
    if isinstance(part, types.EmbeddedResource):
        resource = part.resource
        if isinstance(resource, types.TextResourceContents):
            return resource.text if text_only else f"[resource {resource.uri}]\n{resource.text}"
        if not text_only:
            return f"[resource {resource.uri} left out]"
    return f"[{part.type} left out]"


def _is_spelled_out(data: Any, parts: list[str]) -> bool:
    """Whether the text already is the structured content, as the protocol advises servers.

    Their libraries put a value that is no object under "result", and write a list item by item.
    """
    if any(_spells(part, data) for part in parts):
        return True
    if not (isinstance(data, dict) and data.keys() == {"result"}):
        return False
    value = data["result"]
    if isinstance(value, list) and len(value) == len(parts) and all(map(_spells, parts, value)):
        return True
    return any(_spells(part, value) for part in parts)


def _spells(text: str, value: object) -> bool:
    try:
        return text == value or json.loads(text) == value
    except (ValueError, RecursionError):
        return False
