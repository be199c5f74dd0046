"""Builds the parts of a chat request, for the APIs that are translated into one."""

import json
from collections.abc import Collection

from rftkit_adapters._request_reader import Json, Refusal, RequestReader

_NO_PARAMETERS = {"type": "object", "properties": {}}


def drop_none(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def parts_of(holder: RequestReader, name: str) -> list[RequestReader]:
    """The parts of some content, which may be given as one string."""
    if isinstance(holder.unread.get(name), str):
        return [RequestReader({"text": holder.take(name)})]
    return holder.children(name)


def part_text(part: RequestReader, kinds: Collection[str], because: str) -> str:
    """Raises `Refusal` if the part is not of one of these `kinds`."""
    kind = part.take("type", str) or "text"
    if kind not in kinds:
        raise Refusal(part.path, f"{because}, and this is `{kind}`.")
    return str(part.take("refusal" if kind == "refusal" else "text", str, required=True))


def assistant(content: str | None, calls: list[Json], reasoning: str | None = None) -> Json:
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        # Chat templates and versions of vLLM differ on the name.
        message["reasoning"] = message["reasoning_content"] = reasoning
    return message


def tool_call(call_id: str, name: str | None, arguments: object) -> Json:
    function = {"name": name or "", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def tool_result(call_id: str | None, content: str) -> Json:
    return {"role": "tool", "content": content, "tool_call_id": call_id or ""}


def tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = drop_none(
        name=name,
        description=description or None,
        parameters=parameters or _NO_PARAMETERS,
        strict=strict or None,
    )
    return {"type": "function", "function": function}


def read_tool(given: RequestReader, schema_field: str, **notes: object) -> Json:
    """Chat has no field for the `notes`, so they are added to the description."""
    name = given.take("name", str, required=True)
    lines = [given.take("description", str)]
    lines += [f"{title}: {json.dumps(v, ensure_ascii=False)}" for title, v in notes.items() if v]
    description = "\n".join(filter(None, lines))
    return tool(name, description, given.take(schema_field, dict), given.take("strict", bool))


def function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
