"""Counts the tokens of a request's prompt, for Anthropic's `count_tokens`."""

from rftkit.records import Json
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.errors import ContextOverflow
from rftkit.runtime.model.model_server import ModelServer

# Anthropic's client adds /v1 itself, to a base URL that may already end in it.
COUNT_PATHS = ("messages/count_tokens", "v1/messages/count_tokens")


async def count_tokens(server: ModelServer, request: ChatRequest, settings: Json) -> int:
    """The length of the prompt that `request` would be sampled under, even past the window.

    It samples one token and discards it: not every server can tokenize, and only a real call
    takes every step that shapes the prompt.
    """
    try:
        # With a key, the count does not use up a seed that a later reply would have had.
        sample, _ = await server.answer(request, {**settings, "max_tokens": 1}, "count")
    except ContextOverflow as overflow:
        return await server.upstream.refused_prompt_size(overflow)
    return sample.prompt_tokens
