"""Translates a request of OpenAI's Responses API into a chat request.

The runtime does so for training. Routing does so for the small model, since llama.cpp and vLLM give
logprobs for tool calls only in chat.
"""

from rftkit_adapters import _chat_parts
from rftkit_adapters._request_reader import Json, Refusal, RequestReader

TEXT_PARTS = ("text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text")

_PROVIDERS_STATE = ("previous_response_id", "conversation", "prompt", "background")
_AS_IN_CHAT = ("model", "parallel_tool_calls", "chat_template_kwargs", "top_logprobs", "moderation")


def to_chat(body: Json) -> Json | None:
    """For routing. None, or `Refusal`, if the small model cannot answer the request.

    The agent may go on from a reply that is stored by its id, which only the provider could honour.
    """
    if body.get("store") is not False or any(map(body.get, _PROVIDERS_STATE)):
        return None
    chat = translated(RequestReader(body))
    choice = chat.get("tool_choice")
    is_restricted = isinstance(choice, dict) and "allowed_tools" in choice
    return chat if chat["messages"] and not is_restricted else None


def translated(request: RequestReader) -> Json:
    instructions = request.take("instructions", str)
    messages = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(request.unread.get("input"), str):
        messages.append({"role": "user", "content": request.take("input")})
    for item in request.children("input"):
        _append(messages, _message(item))
    return _chat_parts.drop_none(
        **{name: request.take(name) for name in _AS_IN_CHAT},
        messages=messages,
        tools=[_tool(tool) for tool in request.children("tools")],
        tool_choice=_tool_choice(request),
        response_format=_response_format(request.child("text").child("format")),
        max_tokens=request.take("max_output_tokens"),
        reasoning_effort=request.child("reasoning").take("effort", str),
        logprobs="message.output_text.logprobs" in (request.take("include", list) or ()),
    )


def _message(item: RequestReader) -> Json:
    kind = item.take("type") or "message"
    if kind == "message":
        role = item.choose("role", "system", "developer", "user", "assistant")
        return {"role": role, "content": _text(item, "content")}
    if kind == "reasoning":
        thought = _text(item, "content" if item.unread.get("content") else "summary")
        return _chat_parts.assistant("", [], thought)
    if kind not in ("function_call", "function_call_output"):
        raise Refusal(item.path, f"chat has no item of the type `{kind}`.")
    call_id = item.take("call_id", str, required=True)
    if kind == "function_call_output":
        return _chat_parts.tool_result(call_id, _text(item, "output"))
    call = _chat_parts.tool_call(call_id, item.take("name", str), item.take("arguments"))
    return _chat_parts.assistant("", [call])


def _text(item: RequestReader, name: str) -> str:
    because = "only text can be trained on"
    parts = _chat_parts.parts_of(item, name)
    return "\n".join(_chat_parts.part_text(part, TEXT_PARTS, because) for part in parts)


def _append(messages: list[Json], message: Json) -> None:
    """Add a message, joining the reasoning, text and calls of one reply as chat holds them."""
    last = messages[-1] if messages else {}
    begins_reply = "reasoning" in message or (message["content"] and last.get("content"))
    if message["role"] != "assistant" or last.get("role") != "assistant" or begins_reply:
        messages.append(message)
        return
    last["content"] += message["content"]
    if "tool_calls" in message:
        last.setdefault("tool_calls", []).extend(message["tool_calls"])


def _tool(tool: RequestReader) -> Json:
    if tool.take("type") not in (None, "function"):
        raise Refusal(tool.path, "only the provider can run this tool.")
    if tool.unread.get("name") == "":
        raise Refusal(tool.path_of("name"), "it is empty.", "not valid")
    return _chat_parts.read_tool(tool, "parameters", Returns=tool.take("output_schema", dict))


def _tool_choice(request: RequestReader) -> object:
    if not isinstance(request.unread.get("tool_choice"), dict):
        return request.take("tool_choice")
    choice = request.child("tool_choice")
    if choice.choose("type", "function", "allowed_tools") == "function":
        return _named(choice)
    mode = choice.choose("mode", "auto", "required")
    if "tools" not in choice.unread:
        raise Refusal(choice.path_of("tools"), "it must be a list.", "not valid")
    allowed = {"mode": mode, "tools": [_named(tool) for tool in choice.children("tools")]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _named(tool: RequestReader) -> Json:
    return _chat_parts.function_choice(tool.take("name", str, required=True))


def _response_format(wanted: RequestReader) -> Json | None:
    kind = wanted.choose("type", "text", "json_object", "json_schema") if wanted.unread else "text"
    if kind != "json_schema":
        return {"type": kind} if kind == "json_object" else None
    schema = _chat_parts.drop_none(
        name=wanted.take("name", str) or "output",
        schema=wanted.take("schema", dict),
        strict=wanted.take("strict", bool),
    )
    return {"type": kind, "json_schema": schema}
