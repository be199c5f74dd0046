"""Finds what LiteLLM would change in a request, so that it is refused and not measured.

ART pins a LiteLLM that is older than the models in production, and that guesses what they take.
"""

import re

from rftkit.records import Json

_UNSUPPORTED = re.compile(r"parameters: \[(.*?)]")


def change_to(options: Json, model: str) -> str | None:
    """What would not reach `model` as it stands in `options`, in words. None if all would."""
    import litellm

    name, provider, *_ = litellm.get_llm_provider(model)
    settings = {key: value for key, value in options.items() if key != "messages"}
    try:
        sent = litellm.utils.get_optional_params(name, custom_llm_provider=provider, **settings)
    except litellm.exceptions.UnsupportedParamsError as error:
        if fields := _UNSUPPORTED.search(str(error)):
            return "LiteLLM would drop " + fields[1].replace("'", "`")
        return str(error.message).removeprefix("litellm.UnsupportedParamsError: ").split(". ")[0]
    return _changed_tools(options, sent) or _changed_thinking(options, sent)


def _changed_tools(options: Json, sent: Json) -> str | None:
    if options.get("tools") and len(sent.get("tools") or ()) > len(options["tools"]):
        return (
            "with both `tools` and `response_format`, LiteLLM would add a tool of its own and set "
            "`tool_choice` to it"
        )
    return None


def _changed_thinking(options: Json, sent: Json) -> str | None:
    # Anthropic's models take `thinking`, and Google's `thinkingConfig`.
    thinking = sent.get("thinking") or sent.get("thinkingConfig") or {}
    if "thinking" in options and not thinking:
        return "LiteLLM would drop `thinking`"
    budget = thinking.get("budget_tokens") or thinking.get("thinkingBudget") or 0
    limit = options.get("max_tokens") or options.get("max_completion_tokens")
    if "thinking" not in options and limit and budget >= limit:
        return (
            f"LiteLLM would turn `reasoning_effort` into a budget of {budget:,} tokens, which does "
            f"not fit the limit of {limit:,}"
        )
    is_signed = thinking.get("type") in ("enabled", "adaptive")
    if is_signed and options.get("tools"):
        return "with `thinking` and `tools`, the model's signed thoughts would not be sent back"
    return None
