"""Builds the parts of a `ChatRequest`."""

from collections.abc import Callable

import msgspec

from rftkit.records import Json
from rftkit.runtime.apis.chat_request import Content, Effort
from rftkit.runtime.bodies import convert
from rftkit.runtime.errors import ApiError, unsupported
from rftkit_adapters import _chat_parts
from rftkit_adapters._chat_parts import drop_none
from rftkit_adapters._request_reader import Refusal, RequestReader
from rftkit_adapters._responses_request import TEXT_PARTS

_NO_EFFORT = ("none", "minimal", "disable")


class _Text(msgspec.Struct):
    text: str


def translate(body: Json, translation: Callable[[RequestReader], Json]) -> Json:
    """The fields of a chat request, by one of the adapters' translations."""
    try:
        return translation(RequestReader(body))
    except Refusal as refusal:
        # The runtime also serves calls that belong to no rollout.
        raise ApiError(str(refusal).replace(" in a rollout", ""), param=refusal.field) from None


def text_of(content: Content, where: str) -> str:
    """Content as one string, its parts joined as vLLM would join them."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _part_text(part: Json, where: str) -> str:
    kind = part.get("type", "text")
    if kind not in TEXT_PARTS:
        raise unsupported(where, f"only text can be trained on, and this is `{kind}`.")
    if kind == "refusal":
        return convert(part.get("refusal"), str, f"{where}.refusal")
    return convert(part, _Text, where).text


def tool_call(call_id: str | None, name: str | None, arguments: object) -> Json:
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else msgspec.json.encode(arguments).decode()
    return _chat_parts.tool_call(call_id or "", name, arguments or "{}")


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
