"""Translates a request of Anthropic's Messages API into a chat request.

SageMaker serves only chat, so this cannot be left to the runtime, which reads Messages too. Tests
hold the two to the same prompts and the same refusals.
"""

import json
import re

from rftkit_adapters import _fields
from rftkit_adapters._request_reader import Json, Reader, Refusal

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
_NO_PARAMETERS = {"type": "object", "properties": {}}


def to_chat(body: object) -> Json:
    """The body of a chat request. Raises `Refusal` for what one cannot express."""
    request = Reader(body)
    _refuse_server_state(request)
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
    rest = _fields.flattened(_fields.request_fields(request.rest(_REFUSED, _HARMLESS)))
    return {**rest, "messages": messages, **_given(**fields)}


def _refuse_server_state(request: Reader) -> None:
    if request.child("thread").take("type") not in (None, "create"):
        raise Refusal("thread", _WHOLE_HISTORY)
    if request.child("resumption").take("token"):
        raise Refusal("resumption.token", _WHOLE_HISTORY)
    for edit in request.child("context_management").children("edits"):
        # Whether earlier thinking is shown is the chat template's decision.
        if not edit.take("type", str, required=True).startswith("clear_thinking"):
            raise Refusal(edit.path, _OWN_TRIMMING)


def _messages(message: Reader) -> list[Json]:
    """One message as chat's, in which each tool result is a message of its own."""
    role = message.take("role", str, required=True)
    if message.unread.get("clear_at") == "never":
        message.take("clear_at")
    is_reply = role == "assistant"
    texts, thoughts, calls, results = [], [], [], []
    for block in _blocks(message, "content"):
        kind = block.take("type") or "text"
        if kind == "tool_result" and not is_reply:
            results.append(_tool_result(block))
        elif kind == "tool_use" and is_reply:
            calls.append(_tool_call(block))
        elif kind == "thinking" and is_reply:
            thoughts.append(block.take("thinking", str, required=True))
        else:
            texts.append(_block_text(block, kind))
    if results and not texts:
        return results
    thought = "\n".join(thoughts) or None
    # Chat templates and versions of vLLM differ on the name of the reasoning.
    extras = _given(tool_calls=calls or None, reasoning=thought, reasoning_content=thought)
    return [*results, {"role": role, "content": "\n".join(texts), **extras}]


def _blocks(holder: Reader, name: str) -> list[Reader]:
    if isinstance(holder.unread.get(name), str):
        return [Reader({"text": holder.take(name)})]
    return holder.children(name)


def _text(holder: Reader, name: str) -> str:
    blocks = _blocks(holder, name)
    return "\n".join(_block_text(block, block.take("type") or "text") for block in blocks)


def _block_text(block: Reader, kind: str) -> str:
    if kind != "text":
        raise Refusal(block.path, f"{TEXT_ONLY}, and this is `{kind}`.")
    return str(block.take("text", str, required=True))


def _tool_call(use: Reader) -> Json:
    arguments = json.dumps(use.take("input") or {}, ensure_ascii=False, separators=(",", ":"))
    function = {"name": use.take("name", str) or "", "arguments": arguments}
    return {"id": use.take("id", str, required=True), "type": "function", "function": function}


def _tool_result(result: Reader) -> Json:
    """Chat has no flag for a tool that failed, so the text must say so."""
    if (status := result.take("status")) == "running":
        raise Refusal(result.path_of("status"), "send a result once its tool has finished.")
    text = _text(result, "content")
    if (result.take("is_error") or status == "failed") and not text.startswith("Error"):
        text = f"Error: {text}"
    call_id = result.take("tool_use_id", str, required=True)
    return {"role": "tool", "content": text, "tool_call_id": call_id}


def _tools(request: Reader) -> Json:
    tools = [_tool(tool) for tool in request.children("tools")]
    choice = request.take("tool_choice", dict)
    fields = _fields.chat_tool_choice(choice) if choice else {}
    if not tools and fields.get("tool_choice", "auto") in ("auto", "none"):
        return {}  # vLLM refuses all of these when there are no tools.
    return {"tools": tools, **fields}


def _tool(tool: Reader) -> Json:
    if (kind := tool.take("type")) not in (None, "custom"):
        raise Refusal(tool.path, f"`{kind}` is defined only at Anthropic, and {OWN_TOOLS}")
    if tool.unread.get("allowed_callers") == ["direct"]:
        tool.take("allowed_callers")
    examples = tool.take("input_examples", list)
    note = examples and f"Examples: {json.dumps(examples, ensure_ascii=False)}"
    function = _given(
        name=tool.take("name", str, required=True),
        description="\n".join(filter(None, [tool.take("description", str), note])) or None,
        parameters=tool.take("input_schema", dict) or _NO_PARAMETERS,
        strict=tool.take("strict") or None,
    )
    return {"type": "function", "function": function}


def _output(request: Reader) -> Json:
    config, fields = request.child("output_config"), Json()
    if effort := config.take("effort", str):
        # Not `reasoning_effort`, which would also switch thinking on.
        fields["output_config"] = {"effort": effort}
    for wanted in (request.child("output_format"), config.child("format")):
        if wanted.take("type"):
            schema = {"name": "output", "schema": wanted.take("schema", dict, required=True)}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
