"""Translates a request of Anthropic's Messages API into a chat request.

SageMaker serves only chat, so the adapters translate. The runtime uses `translated` too, after it
has checked the fields against its own lists. A test holds the two to the same refusals.
"""

import json
import re

from rftkit_adapters import _chat_parts, _fields
from rftkit_adapters._request_reader import Json, Refusal, RequestReader

TEXT_ONLY = "only text, thinking, tool calls and their results can be trained on"
OWN_TOOLS = "a tool must be a plain function, which the agent runs."
EVERY_TOOL = "the policy sees every tool at once, and calls it directly."
_WHOLE_HISTORY = "send the whole history with each call."
_OWN_TRIMMING = "the history is never edited for you. Trim it in the agent."

_REFUSED = {
    **dict.fromkeys(("mcp_servers", "container"), OWN_TOOLS),
    **dict.fromkeys(("defer_loading", "allowed_callers", "toolset_name"), EVERY_TOOL),
    **dict.fromkeys(("compaction", "clear_at"), _OWN_TRIMMING),
    "task_budget": "only the provider's own models can keep to it.",
    "output_config": "set it on the request.",
    "continue_final_message": "a last assistant message is continued without it.",
}
_HARMLESS = frozenset(
    {
        *("cache_control", "citations", "parsed_output", "signature", "caller", "keep"),
        *("eager_input_streaming", "speed", "inference_geo", "diagnostics", "billing_policy"),
        *("user_profile_id", "workspace_id"),
    }
)
# Coding agents send it to Anthropic. It differs in each request, so no prompt would extend another.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*|\nx-anthropic-billing-header:.*")


def to_chat(body: object) -> Json:
    """The body of a chat request. Raises `Refusal` for what one cannot express."""
    request = RequestReader(body)
    _refuse_server_state(request)
    chat = translated(request)
    for message in chat["messages"]:
        for call in message.get("tool_calls", ()):
            given = call["function"]["arguments"] or {}
            text = json.dumps(given, ensure_ascii=False, separators=(",", ":"))
            call["function"]["arguments"] = text
    return _fields.flattened(_fields.request_fields(request.rest(_REFUSED, _HARMLESS))) | chat


def translated(request: RequestReader) -> Json:
    """The fields that chat spells in another way. A call's arguments are left as an object."""
    system = _BILLING_HEADER.sub("", _text(request, "system"))
    turns = [chat for message in request.children("messages") for chat in _messages(message)]
    if not turns:
        raise Refusal("messages", "it must hold a message.", "not valid")
    messages = [{"role": "system", "content": system}, *turns] if system else turns
    fields = {"stop": request.take("stop_sequences", list), **_tools(request), **_output(request)}
    if len(messages) > 1 and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()  # An empty prefill is none.
    elif messages[-1]["role"] == "assistant":
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return _chat_parts.drop_none(messages=messages, **fields)


def _refuse_server_state(request: RequestReader) -> None:
    if request.child("thread").take("type") not in (None, "create"):
        raise Refusal("thread", _WHOLE_HISTORY)
    if request.child("resumption").take("token"):
        raise Refusal("resumption.token", _WHOLE_HISTORY)
    for edit in request.child("context_management").children("edits"):
        # Whether earlier thinking is shown is the chat template's decision.
        if not edit.take("type", str, required=True).startswith("clear_thinking"):
            raise Refusal(edit.path, _OWN_TRIMMING)


def _messages(message: RequestReader) -> list[Json]:
    """One message as chat's, in which each tool result is a message of its own."""
    role = message.choose("role", "user", "assistant", "system")
    if message.unread.get("clear_at") == "never":
        message.take("clear_at")
    is_reply = role == "assistant"
    texts, thoughts, calls, results = [], [], [], []
    for block in _chat_parts.parts_of(message, "content"):
        kind = block.unread.get("type")
        if kind == "tool_result" and not is_reply:
            results.append(_tool_result(block))
        elif kind == "tool_use" and is_reply:
            id_ = block.take("id", str, required=True)
            calls.append(_chat_parts.tool_call(id_, block.take("name", str), block.take("input")))
        elif kind == "thinking" and is_reply:
            thoughts.append(block.take("thinking", str, required=True))
        else:
            texts.append(_block_text(block))
        block.take("type")
    if is_reply:
        return [_chat_parts.assistant("\n".join(texts), calls, "\n".join(thoughts))]
    if results and not texts:
        return results
    return [*results, {"role": role, "content": "\n".join(texts)}]


def _text(holder: RequestReader, name: str) -> str:
    return "\n".join(map(_block_text, _chat_parts.parts_of(holder, name)))


def _block_text(block: RequestReader) -> str:
    return _chat_parts.part_text(block, ["text"], TEXT_ONLY)


def _tool_result(result: RequestReader) -> Json:
    """Chat has no flag for a tool that failed, so the text must say so."""
    if (status := result.take("status", str)) == "running":
        raise Refusal(result.path_of("status"), "send a result once its tool has finished.")
    text = _text(result, "content")
    if (result.take("is_error", bool) or status == "failed") and not text.startswith("Error"):
        text = f"Error: {text}"
    return _chat_parts.tool_result(result.take("tool_use_id", str, required=True), text)


def _tools(request: RequestReader) -> Json:
    tools = [_tool(tool) for tool in request.children("tools")]
    choice, fields = request.child("tool_choice"), Json()
    if choice.unread:
        kind = choice.choose("type", "auto", "any", "tool", "none")
        name = choice.take("name", str, required=kind == "tool")
        is_single = choice.take("disable_parallel_tool_use", bool)
        checked = {"type": kind, "name": name, "disable_parallel_tool_use": is_single}
        fields = _fields.chat_tool_choice(checked)
    if not tools and fields.get("tool_choice", "auto") in ("auto", "none"):
        return {}  # vLLM refuses all of these when there are no tools.
    return {"tools": tools, **fields}


def _tool(tool: RequestReader) -> Json:
    if (kind := tool.take("type")) not in (None, "custom"):
        raise Refusal(tool.path, f"`{kind}` is defined only at Anthropic, and {OWN_TOOLS}")
    if tool.unread.get("allowed_callers") == ["direct"]:
        tool.take("allowed_callers")
    return _chat_parts.read_tool(tool, "input_schema", Examples=tool.take("input_examples", list))


def _output(request: RequestReader) -> Json:
    config, fields = request.child("output_config"), Json()
    if effort := config.take("effort", str):
        # Not `reasoning_effort`, which would also switch thinking on.
        fields["output_config"] = {"effort": effort}
    for wanted in (request.child("output_format"), config.child("format")):
        if wanted.unread:
            kind = wanted.choose("type", "json_schema")
            schema = {"name": "output", "schema": wanted.take("schema", dict, required=True)}
            fields["response_format"] = {"type": kind, "json_schema": schema}
    return fields
