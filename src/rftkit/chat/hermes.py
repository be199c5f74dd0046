"""The Hermes convention for tool calls in plain text: JSON between `<tool_call>` tags."""

import json
import re

from rftkit.chat.messages import content_text, function_of, parsed_arguments, tool_call
from rftkit.records import Json

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_OPENING = re.compile(r"<tool_call>\s*")
# A stop sequence or the end-of-turn token may take the place of the last closing tag.
_CLOSING = re.compile(r"\s*(?:</tool_call>|\Z)")
RESULT = re.compile(r"<tool_response>\n(.*?)\n</tool_response>\n?", re.DOTALL)
_DECODER = json.JSONDecoder()

# Adapters are trained on this wording, so changing it would break the ones that exist.
_INSTRUCTION = (
    "You can call these tools:\n<tools>\n%s\n</tools>\n"
    'To call one, reply:\n<tool_call>\n{"name": <tool name>, "arguments": <JSON object>}\n'
    "</tool_call>"
)


def tools_in_prompt(messages: list[Json], tools: list[Json] | None) -> list[Json]:
    """The same conversation with its tools, calls and results written out as text."""
    written: list[Json] = []
    after_result = False
    for message in messages:
        role, text = message["role"], content_text(message)
        if role == "tool":
            text = f"<tool_response>\n{text}\n</tool_response>"
        if after_result and role in ("tool", "user"):
            # Some templates insist that user and assistant alternate.
            written[-1]["content"] += f"\n{text}"
        elif role == "tool":
            written.append({"role": "user", "content": text})
        else:
            calls = [_call_text(call) for call in message.get("tool_calls") or ()]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            written.append({**rest, "content": "\n".join(filter(None, [text, *calls]))})
        after_result = role == "tool"
    return _with_instruction(written, tools) if tools else written


def as_text(message: Json) -> Json:
    """One message with its calls, or the result that it is, written out as text."""
    return tools_in_prompt([message], None)[0]


def parse_tool_calls(text: str) -> tuple[str | None, list[Json]]:
    """Split a reply into its text and its calls in OpenAI's form. A malformed call stays text."""
    calls, pieces, position = [], [], 0
    for opening in _OPENING.finditer(text):
        if opening.start() >= position and (found := _call_at(text, opening.end())):
            pieces.append(text[position : opening.start()])
            call, position = found
            calls.append(call)
    if not calls:
        return text, []
    return "".join([*pieces, text[position:]]).strip() or None, calls


def _with_instruction(messages: list[Json], tools: list[Json]) -> list[Json]:
    instruction = _INSTRUCTION % "\n".join(_dump(tool.get("function", tool)) for tool in tools)
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    system, *rest = messages
    content = "\n\n".join(filter(None, [system["content"], instruction]))
    return [{**system, "content": content}, *rest]


def _call_text(call: Json) -> str:
    function = call.get("function") or {}
    parsed = function_of(function.get("name"), parsed_arguments(function))
    # Broken arguments go back as they came, so that the model sees its own mistake.
    raw = function.get("arguments")
    text = parsed["arguments"] if parsed else raw if isinstance(raw, str) else _dump(raw)
    name = _dump(function.get("name") or "")
    return f'{_OPEN}\n{{"name": {name}, "arguments": {text}}}\n{_CLOSE}'


def _call_at(text: str, start: int) -> tuple[Json, int] | None:
    """The call whose JSON begins at `start`, and where its closing tag ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    closing = _CLOSING.match(text, end)
    if not closing or not isinstance(value, dict):
        return None
    call = tool_call(value.get("name"), value.get("arguments"))
    return (call, closing.end()) if call else None


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
