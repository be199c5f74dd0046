"""OpenInference's spans, which Phoenix and Arize use."""

from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms.attributes import nested
from rftkit.transcripts.forms.items import LoggedCall
from rftkit.transcripts.spellings.messages import are_messages
from rftkit.transcripts.spellings.responses import is_whole_response
from rftkit.transcripts.spellings.values import (
    as_text,
    count_in,
    decoded,
    first_of,
    list_in,
    object_in,
)


def is_model_call(attributes: Json) -> bool:
    return as_text(nested(attributes, "openinference.span.kind")) == "LLM"


def call_of(attributes: Json, request: Any, response: Any) -> LoggedCall:
    """The provider's own bodies are read where the span has them, as they hold the most."""
    request = decoded(nested(attributes, "input.value") or request)
    response = decoded(nested(attributes, "output.value") or response)
    asked = _messages(attributes, "llm.input_messages")
    is_native = is_whole_response(response)
    if is_native and are_messages(request):
        # The Agents SDK's input is without its instructions, which not every server echoes.
        has_instructions = asked and asked[0]["role"] == "system" and len(asked) > len(request)
        request = [asked[0], *request] if has_instructions else request
    elif not (is_native and first_of(object_in(request), "messages", "input")):
        request = asked or request
    endings = list_in(nested(attributes, "gen_ai.response.finish_reasons"))
    if not is_native:
        response = _messages(attributes, "llm.output_messages") or response
    settings = object_in(nested(attributes, "llm.invocation_parameters"))
    if are_echoed(settings):
        settings = {}
    tools = [nested(tool, "tool.json_schema") for tool in list_in(nested(attributes, "llm.tools"))]
    if tools and not settings.get("tools") and not object_in(response).get("tools"):
        settings = {**settings, "tools": tools}
    return LoggedCall(
        request,
        response,
        session=as_text(nested(attributes, "session.id")),
        settings=settings,
        served=as_text(nested(attributes, "llm.model_name")),
        ending=nested(attributes, "llm.finish_reason") or next(iter(endings), None),
        usage={
            "prompt_tokens": count_in(nested(attributes, "llm.token_count.prompt")),
            "completion_tokens": count_in(nested(attributes, "llm.token_count.completion")),
        },
    )


def are_echoed(parameters: Json) -> bool:
    """Whether these are a response's fields, which hold defaults that the agent never sent."""
    return "created_at" in parameters


def _messages(attributes: Json, prefix: str) -> list[Json]:
    return [_message(nested(each, "message")) for each in list_in(nested(attributes, prefix))]


def _message(given: Json) -> Json:
    parts = [nested(part, "message_content") for part in given.get("contents") or ()]
    # Anthropic's calls are among its parts as well.
    parts = [part for part in parts if part.get("type") != "tool_use"]
    calls = [nested(call, "tool_call") for call in given.get("tool_calls") or ()]
    if name := given.get("function_call_name"):
        calls.append({"name": name, "arguments": given.get("function_call_arguments_json")})
    is_result = given.get("tool_call_id") or given.get("role") == "tool"
    return {
        "role": "tool" if is_result else given.get("role", "assistant"),
        "content": parts or given.get("content"),
        "name": None if is_result else given.get("name"),
        "tool_calls": calls,
        "tool_call_id": given.get("tool_call_id"),
    }
