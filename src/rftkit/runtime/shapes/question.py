"""What every API's request becomes, and the pieces that their translations share."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Protocol

import msgspec

from rftkit.runtime.bodies import convert
from rftkit.runtime.refusals import Refusal, unsupported
from rftkit.store import Json

Budget = Annotated[int, msgspec.Meta(ge=1)]
Content = str | list[Json] | None

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(slots=True)
class Question:
    """A model call in chat terms. `options` are the fields that go to the model server as is."""

    model: str
    messages: list[Json]
    options: Json
    max_tokens: int | None
    stream: bool
    stream_usage: bool = False
    logprobs: bool = False


class Shape(Protocol):
    """One API. `response` is the chat completion that is recorded."""

    def question(self, body: Json) -> Question: ...

    def reply(self, question: Question, response: Json) -> Json: ...

    def events(self, question: Question, response: Json) -> Iterator[bytes]: ...

    def error_event(self, refusal: Refusal) -> bytes: ...


class _Text(msgspec.Struct):
    text: str


def text_of(content: Content, where: str) -> str:
    """Content as one string, its parts joined as vLLM would join them."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def part_text(part: Json, where: str) -> str:
    kind = part.get("type", "text")
    if kind == "refusal":
        return convert(part.get("refusal"), str, f"{where}.refusal")
    if kind not in _TEXT_PARTS:
        raise unsupported(where, f"only text can be trained on, and this is `{kind}`.")
    return convert(part, _Text, where).text


def assistant(content: str, calls: list[Json], reasoning: str | None) -> Json:
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        # Chat templates and versions of vLLM differ on the name.
        message["reasoning"] = message["reasoning_content"] = reasoning
    return message


def tool_call(call_id: str | None, name: str | None, arguments: object) -> Json:
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
    function = {"name": name or "", "arguments": arguments or "{}"}
    return {"id": call_id or "", "type": "function", "function": function}


def tool_result(call_id: str | None, content: str) -> Json:
    return {"role": "tool", "content": content, "tool_call_id": call_id or ""}


def tool(name: str, description: str | None, parameters: Json | None) -> Json:
    described = {"description": description} if description else {}
    function = {"name": name, **described, "parameters": parameters or _NO_PARAMETERS}
    return {"type": "function", "function": function}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_options(tools: list[Json], choice: str | Json | None, parallel: bool | None) -> Json:
    """The tool fields of a chat request. vLLM refuses them all when there are no tools."""
    names = [tool["function"]["name"] for tool in tools]
    if isinstance(choice, dict) and (name := choice["function"]["name"]) not in names:
        raise Refusal(f"`tool_choice` names {name}, which is not in `tools`.", param="tool_choice")
    if not tools:
        if choice == "required":
            raise Refusal("`tool_choice` asks for a call, but `tools` is empty.", param="tools")
        return {}
    return given(tools=tools, tool_choice=choice, parallel_tool_calls=parallel)


def given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def refuse_fields(body: Json, reasons: Mapping[str, str]) -> None:
    for field in body:
        if field in reasons and body[field]:
            raise unsupported(field, reasons[field])


def event(data: Json, name: str | None = None) -> bytes:
    """One server-sent event."""
    heading = f"event: {name}\n".encode() if name else b""
    return b"%bdata: %b\n\n" % (heading, msgspec.json.encode(data))
