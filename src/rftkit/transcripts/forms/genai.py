"""OpenTelemetry's GenAI spans: with messages as attributes, or in the older forms."""

from typing import Any

from rftkit.records import Json
from rftkit.transcripts.forms.attributes import nested
from rftkit.transcripts.forms.items import LoggedCall
from rftkit.transcripts.spellings.messages import are_messages
from rftkit.transcripts.spellings.values import as_text, decoded, first_of, list_in, object_in

TOOLS = "gen_ai.tool.definitions"

_CHATS = ("chat", "generate_content")
_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def is_model_call(attributes: Json) -> bool:
    operation = first_of(attributes, "gen_ai.operation.name", "llm.request.type")
    if operation is None:
        return bool(first_of(attributes, "gen_ai.input.messages", "gen_ai.prompt.0.role"))
    return operation in _CHATS


def call_of(
    attributes: Json, events: list[tuple[str, Json]], request: Any, response: Any
) -> LoggedCall:
    events = [*events, *((e.get("event.name"), e) for e in list_in(attributes.get("events")))]
    for name, fields in events:
        if name == "gen_ai.client.inference.operation.details":
            attributes = attributes | fields
    asked = _listed(attributes, "gen_ai.input.messages", "gen_ai.prompt")
    asked = asked or [_message(_ROLES[name], fields) for name, fields in events if name in _ROLES]
    answered = _listed(attributes, "gen_ai.output.messages", "gen_ai.completion")
    answered = answered or [_choice(fields) for name, fields in events if name == "gen_ai.choice"]
    endings = list_in(attributes.get("gen_ai.response.finish_reasons"))
    usage = object_in(nested(attributes, "gen_ai.usage"))
    return LoggedCall(
        _with_instructions(asked or decoded(request), attributes.get("gen_ai.system_instructions")),
        answered or response,
        session=as_text(attributes.get("gen_ai.conversation.id")),
        settings={
            "model": attributes.get("gen_ai.request.model"),
            "tools": _tools(attributes) or None,
            "max_tokens": attributes.get("gen_ai.request.max_tokens"),
            "stop": list_in(attributes.get("gen_ai.request.stop_sequences")) or None,
        },
        served=as_text(attributes.get("gen_ai.response.model")),
        ending=endings[0] if endings else None,
        usage=usage,
    )


def _tools(attributes: Json) -> Any:
    """Older releases of OpenLLMetry and of Pydantic AI have names of their own for them."""
    parameters = object_in(attributes.get("model_request_parameters"))
    return (
        list_in(attributes.get(TOOLS))
        or nested(attributes, "llm.request.functions")
        or [*parameters.get("function_tools", ()), *parameters.get("output_tools", ())]
    )


def _listed(attributes: Json, name: str, older_name: str) -> Any:
    """A text that is cut short is passed on, so that it is named as unreadable."""
    return decoded(attributes.get(name) or nested(attributes, older_name))


def _with_instructions(messages: Any, instructions: Any) -> Any:
    """Some instrumentation has them among the messages as well."""
    if not (instructions and are_messages(messages)) or messages[0].get("role") == "system":
        return messages
    return [{"role": "system", "content": list_in(instructions) or instructions}, *messages]


def _message(role: str, fields: Json) -> Json:
    """Strands writes Converse's blocks as an event's content."""
    content = fields.get("content")
    blocks = list_in(content)
    names = {name for block in blocks if isinstance(block, dict) for name in block}
    if "toolResult" in names:
        return {"role": "user", "content": blocks}
    if role != "tool" and names & {"text", "toolUse", "reasoningContent"}:
        content = blocks
    id_ = fields.get("id") if role == "tool" else None
    calls = fields.get("tool_calls")
    return {"role": role, "content": content, "tool_calls": calls, "tool_call_id": id_}


def _choice(fields: Json) -> Json:
    given = object_in(fields.get("message")) or {"content": fields.get("message")}
    # Pydantic AI's event has no such field, which does not mean that the reply broke off.
    ending = {"finish_reason": fields["finish_reason"]} if "finish_reason" in fields else {}
    return _message("assistant", given) | ending
