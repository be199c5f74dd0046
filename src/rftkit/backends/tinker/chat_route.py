"""Wraps ART's chat route for Tinker, which checks no key and ignores what it cannot do."""

import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import tinker
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from rftkit.chat import formats
from rftkit.records import Json

_IGNORED = ("stop", "top_logprobs", "chat_template_kwargs", "continue_final_message")
_NOT_STRICT = (
    "A tool's `strict` is not enforced: Tinker has no grammars. Check a call's arguments in the "
    "agent."
)
_OVERFLOW = re.compile(r"context window: (\d+)[^>]*> (\d+)")


def chat_app(
    chat: Callable[[Json], Awaitable[Any]],
    api_key: str,
    renderer: Any,
    tokenizer: Any,
    describe: Callable[[BaseException], str],
) -> Starlette:
    """An app that checks each request, passes it to `chat`, and replies in vLLM's shape."""
    native_tools = _renders_tools(renderer)

    async def answer(request: Request) -> JSONResponse:
        offered = request.headers.get("Authorization", "").encode()
        if not secrets.compare_digest(offered, f"Bearer {api_key}".encode()):
            return _error(401, "The key is wrong.")
        body = await request.json()
        if field := _unsupported(body):
            return _error(400, f"The tinker backend cannot honour `{field}`. Remove it.")
        tools = None if body.get("tool_choice") == "none" else body.get("tools")
        try:
            reply = await chat({**body, **_conversation(body["messages"], tools, native_tools)})
        except HTTPException as error:
            return _error(error.status_code, error.detail)
        except (tinker.TinkerError, ValueError) as error:
            return _failure(describe(error))
        completion = reply.model_dump(mode="json")
        for choice in completion["choices"]:
            completion["prompt_token_ids"] = choice.pop("prompt_token_ids")  # where vLLM has them
            text = tokenizer.decode(choice["token_ids"], skip_special_tokens=True)
            _repair_tool_calls(choice["message"], text, bool(tools))
        if any(tool["function"].get("strict") for tool in tools or ()):
            completion["rftkit_warnings"] = [_NOT_STRICT]
        return JSONResponse(completion)

    return Starlette(routes=[Route("/v1/chat/completions", answer, methods=["POST"])])


def _renders_tools(renderer: Any) -> bool:
    tool = {"name": "probe", "description": "", "parameters": {}}
    try:
        return "probe" in str(renderer.create_conversation_prefix_with_tools([tool], ""))
    except NotImplementedError:
        return False


def _unsupported(body: Json) -> str | None:
    if body.get("tool_choice", "auto") not in ("auto", "none"):
        return "tool_choice"
    if (body.get("response_format") or {}).get("type", "text") != "text":
        return "response_format"
    return next((field for field in _IGNORED if body.get(field)), None)


def _conversation(messages: list[Json], tools: list[Json] | None, native: bool) -> Json:
    if not native:
        return {"messages": formats.tools_in_prompt(messages, tools), "tools": None}
    if tools and messages[0]["role"] != "system":  # without one, ART drops the tools
        messages = [{"role": "system", "content": ""}, *messages]
    # Some formats name the tool in its result.
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls") or ()}
        name = names.get(message.get("tool_call_id", ""))
        named.append({**message, "name": name} if name else message)
    return {"messages": named, "tools": tools}


def _repair_tool_calls(message: Json, text: str, has_tools: bool) -> None:
    calls = message.get("tool_calls") or []
    if not calls and "<tool_call>" in text:
        # A renderer hides a broken call, and one without tools does not see a good one.
        message["content"], calls = formats.calls_in_text(text) if has_tools else (text, [])
    for call in calls:
        if call["id"].startswith("call_"):  # ART counts from 0 in every reply
            call["id"] = f"call_{secrets.token_hex(12)}"
    message["tool_calls"] = calls or None


def _failure(detail: str) -> JSONResponse:
    if sizes := _OVERFLOW.search(detail):
        # In vLLM's words, from which the runtime works out a budget that fits.
        limit = f"This model's maximum context length is {sizes[2]} tokens"
        return _error(400, f"{limit}, and the prompt has {sizes[1]} input tokens.")
    return _error(400 if "context window" in detail else 502, f"Tinker failed: {detail}")


def _error(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": {"message": message, "code": status}}, status)
