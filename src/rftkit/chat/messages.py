"""Messages and tool calls in OpenAI's form, whatever the model that wrote them."""

import json
import secrets
import time

from rftkit.records import Json


def tool_call(name: object, arguments: object) -> Json | None:
    """A new call from what a model wrote, or None if no agent could run it."""
    if isinstance(arguments, str) and arguments:  # Granite writes its JSON as a string
        arguments = parsed_arguments({"arguments": arguments})
    function = function_of(name, arguments)
    return function and {"id": new_call_id(), "type": "function", "function": function}


def unquoted(call: Json) -> Json:
    """A call whose arguments a server has passed on as Granite writes them, with them as JSON."""
    function = call.get("function") or {}
    text = parsed_arguments(function)
    if not (isinstance(text, str) and text.startswith("{")):
        return call
    return {**call, "function": {**function, "arguments": text}}


def calls_are_well_formed(message: Json) -> bool:
    return all(map(is_well_formed, message.get("tool_calls") or ()))


def is_well_formed(call: Json) -> bool:
    """Whether a call in OpenAI's form has a name, and arguments that are a JSON object."""
    function = call.get("function") or {}
    return function_of(function.get("name"), parsed_arguments(function)) is not None


def parsed_arguments(function: Json) -> object:
    arguments = function.get("arguments")
    if arguments in (None, ""):
        return {}
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return None


def content_text(message: Json) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "\n".join(part.get("text", "") for part in content)
    return content if isinstance(content, str) else ""


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def function_of(name: object, arguments: object) -> Json | None:
    """A call's `function`, with its arguments as JSON text, or None if it is malformed."""
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return None
    try:
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        (name + text).encode()  # Half of a surrogate pair could not be sent on.
    except (ValueError, RecursionError):
        return None
    return {"name": name, "arguments": text}


def chat_completion(model: str, choice: Json, prompt_tokens: int, completion_tokens: int) -> Json:
    """The body of a reply that has just been made."""
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }
