"""The tokens that a model call used, in one form for every API."""

from typing import Any

# Each count that a price may depend on, and where one provider or framework or another puts it.
_PARTS = {
    "cached_tokens": (
        "prompt_tokens_details.cached_tokens",
        "prompt_cache_hit_tokens",
        "input_tokens_details.cached_tokens",
        "cache_read_input_tokens",
        "cacheReadInputTokens",
        "input_token_details.cache_read",
    ),
    "cache_write_tokens": (
        "prompt_tokens_details.cache_write_tokens",
        "input_tokens_details.cache_write_tokens",
        "cache_creation_input_tokens",
        "cacheWriteInputTokens",
        "input_token_details.cache_creation",
    ),
    "reasoning_tokens": (
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
        "output_tokens_details.thinking_tokens",
        "output_token_details.reasoning",
    ),
}


def usage_of(given: object) -> dict[str, int] | None:
    """`prompt_tokens` and `completion_tokens`, and those parts of them that are known.

    The first includes `cached_tokens` and `cache_write_tokens`, and the second `reasoning_tokens`.
    It is None if the provider counted nothing, which some frameworks spell as zeros.
    """
    prompt = _count(given, "prompt_tokens", "input_tokens", "inputTokens")
    completion = _count(given, "completion_tokens", "output_tokens", "outputTokens")
    if prompt is None or completion is None:
        return None
    counts = {name: _count(given, *paths) for name, paths in _PARTS.items()}
    parts = {name: count for name, count in counts.items() if count is not None}
    total = _count(given, "total_tokens", "totalTokens")
    if not _includes_cache(given, total == prompt + completion):
        prompt += parts.get("cached_tokens", 0) + parts.get("cache_write_tokens", 0)
    if not prompt:
        return None
    # Some servers, such as xAI's, count reasoning only in the total.
    completion = max(completion, (total or 0) - prompt)
    return {"prompt_tokens": prompt, "completion_tokens": completion, **parts}


def _includes_cache(given: object, adds_up: bool) -> bool:
    """Anthropic and Bedrock count cached tokens beside the prompt's, and the others among them."""
    if _count(given, "prompt_tokens") is not None:
        return True
    if _count(given, "inputTokens") is not None:
        return adds_up  # Strands gives every provider's counts under Bedrock's names.
    return _count(given, "cache_read_input_tokens", "cache_creation_input_tokens") is None


def _count(given: object, *paths: str) -> int | None:
    for path in paths:
        value: Any = given
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, int):
            return value
    return None
