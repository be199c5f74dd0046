"""Why a reply ended, in every provider's words. Only the endings listed as whole count as such."""

# OpenAI's, Anthropic's and Bedrock's; then Cohere's, and those of servers for open models.
_WHOLE = (
    *("stop", "tool_calls", "function_call", "completed", "end_turn", "stop_sequence", "tool_use"),
    *("complete", "tool_call", "eos", "eos_token"),
)
_TOO_LONG = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
_FILTERED = ("content_filter", "content_filtered", "guardrail_intervened", "refusal", "safety")


def is_whole(ending: str | None) -> bool:
    return ending is not None and ending.lower() in _WHOLE


def in_chats_words(ending: str) -> str:
    """The `finish_reason` of a reply that is not whole. Where chat has no word, it is as it was."""
    if ending.lower() in _TOO_LONG:
        return "length"
    return "content_filter" if ending.lower() in _FILTERED else ending
