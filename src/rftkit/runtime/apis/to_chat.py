"""Builds the parts of a `ChatRequest`, for the APIs that are translated into one."""

import json

import msgspec

from rftkit.records import Json
from rftkit.runtime.apis.chat_request import Content, Effort
from rftkit.runtime.apis.known_fields import TEXT_PARTS
from rftkit.runtime.bodies import convert
from rftkit.runtime.errors import ApiError, unsupported

_NO_EFFORT = ("none", "minimal", "disable")
_NO_PARAMETERS = {"type": "object", "properties": {}}


class _Text(msgspec.Struct):
    text: str


def text_of(content: Content, where: str) -> str:
    """Content as one string, its parts joined as vLLM would join them."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def part_text(part: Json, where: str) -> str:
    kind = part.get("type", "text")
    if kind not in TEXT_PARTS:
        raise unsupported(where, f"only text can be trained on, and this is `{kind}`.")
    if kind == "refusal":
        return convert(part.get("refusal"), str, f"{where}.refusal")
    return convert(part, _Text, where).text


def assistant(content: str | None, calls: list[Json], reasoning: str | None = None) -> Json:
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


def tool(
    name: str,
    description: str | None,
    parameters: Json | None,
    strict: bool | None,
    **extra: object,
) -> Json:
    """A chat tool. What is `extra` has no field there, so it is added to the description."""
    notes = (f"{title}: {json.dumps(v, ensure_ascii=False)}" for title, v in extra.items() if v)
    text = "\n".join(filter(None, [description, *notes]))
    function = {"description": text or None, "parameters": parameters or _NO_PARAMETERS}
    return {"type": "function", "function": drop_none(name=name, **function, strict=strict or None)}


def function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_options(
    tools: list[Json],
    choice: str | Json | None,
    parallel: bool | None,
    allowed: list[str] | None = None,
) -> Json:
    """The tool fields of a chat request. The model sees only the `allowed` tools, if given."""
    names = [tool["function"]["name"] for tool in tools]
    if isinstance(choice, dict) and (name := choice["function"]["name"]) not in names:
        raise ApiError(f"`tool_choice` names {name}, which is not in `tools`.", param="tool_choice")
    if unknown := set(allowed or ()) - set(names):
        message = f"`tool_choice` allows {min(unknown)}, which is not in `tools`."
        raise ApiError(message, param="tool_choice")
    tools = [tool for tool in tools if allowed is None or tool["function"]["name"] in allowed]
    if not tools and choice == "required":
        raise ApiError("`tool_choice` asks for a call, but `tools` is empty.", param="tools")
    fields = drop_none(tools=tools, tool_choice=choice, parallel_tool_calls=parallel)
    return fields if tools else {}  # vLLM refuses them all when there are no tools.


def prefill_options(messages: list[Json], options: Json, where: str) -> Json:
    """vLLM's fields for a reply that continues the last of `messages`, which is at `where`."""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last or not last["content"]:
        raise unsupported(
            where, "only an assistant message that has text and no tool call can be continued."
        )
    if "response_format" in options or options.get("tool_choice", "auto") not in ("auto", "none"):
        # Their grammar would start at the first sampled token, as if nothing were written yet.
        raise unsupported(
            where,
            "a prefilled reply cannot also be held to an output schema or a forced tool. "
            "Leave out one of the two.",
        )
    return {"continue_final_message": True, "add_generation_prompt": False}


def drop_none(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def logprob_options(wanted: object, top: int | None) -> Json:
    """Logprobs are always recorded, but only an agent that asks needs the tokens spelled out."""
    if not wanted:
        return {}
    return drop_none(logprobs=True, return_tokens_as_token_ids=False, top_logprobs=top or None)


def is_between_tools(thinking: object) -> bool:
    """Anthropic defines it as thinking turned off, but for progress notes between tool calls."""
    return isinstance(thinking, dict) and thinking.get("type") == "between_tools"


def effort(level: str | None, thinking: Json | bool | None, level_switches: bool = True) -> Effort:
    """From a level of effort and a `thinking` switch. At Anthropic, a level switches nothing on."""
    if is_between_tools(thinking):
        return Effort(False, level, {"thinking": thinking})
    if thinking is not None:
        thinks = thinking if isinstance(thinking, bool) else thinking.get("type") != "disabled"
        return Effort(thinks, level if thinks else None, {"thinking": thinking})
    if not (level and level_switches):
        return Effort(None, level)
    thinks = level not in _NO_EFFORT
    return Effort(thinks, level if thinks else None, {"reasoning_effort": level})
