"""Asks a LiteLLM model for structured output. Importing this takes seconds."""

import asyncio
import json
import os
import random
import re
import warnings
from typing import TypeVar

import litellm
import openai
from pydantic import BaseModel

from rftkit.errors import RunError, UsageError
from rftkit.tasks.settings import TaskSettings

_Shape = TypeVar("_Shape", bound=BaseModel)
_OBJECT_START = re.compile(r'\{\s*"')
# Statuses that asking again will not change, and the setting to look at.
_LASTING = {
    400: "`tasks.model`, which must support structured output",
    401: "the key in the environment",
    403: "the key in the environment",
    404: "`tasks.model` and `tasks.api_base`",
}


class Generator:
    def __init__(self, settings: TaskSettings) -> None:
        # Both keep LiteLLM's chatter out of the command's output.
        litellm.suppress_debug_info = True
        warnings.filterwarnings("ignore", r"(?s)Pydantic serializer warnings.*Expected `Message`")
        try:
            litellm.get_llm_provider(str(settings.model))
        except openai.BadRequestError:
            raise UsageError(
                f"`tasks.model` needs its provider in front. If {settings.model!r} is on your own "
                f"server, use 'openai/{settings.model}' with `tasks.api_base`."
            ) from None
        self._settings = settings
        self._key = _key(settings)

    async def ask(self, request: str, shape: type[_Shape]) -> _Shape:
        """A reply in this shape, or a `RunError` with the last thing that went wrong."""
        settings, problem = self._settings, ""
        for attempt in range(settings.retries + 1):
            try:
                reply = await self._complete(request, shape)
            except openai.OpenAIError as error:
                problem = str(error)[:500]
                if advice := _LASTING.get(getattr(error, "status_code", 0)):
                    raise RunError(
                        f"{settings.model} refused to write tasks. Check {advice}: {problem}"
                    ) from None
                if attempt < settings.retries:
                    await asyncio.sleep(min(60, random.uniform(0.5, 1) * 2**attempt))
                continue
            if parsed := _parse(reply, shape):
                return parsed
            problem = (
                f"its reply was {reply[:500]!r}, not the JSON that was asked for. Choose a "
                "`tasks.model` that supports structured output, or a smaller `tasks.batch_size`."
            )
        raise RunError(
            f"{settings.model} wrote no tasks in {settings.retries + 1} attempts: {problem}"
        )

    async def _complete(self, request: str, shape: type[BaseModel]) -> str:
        response = await litellm.acompletion(
            model=self._settings.model,
            messages=[{"role": "user", "content": request}],
            response_format=shape,
            api_base=self._settings.api_base,
            api_key=self._key,
            timeout=self._settings.timeout,
            max_retries=0,
        )
        return "".join(choice.message.content or "" for choice in response.choices[:1])


def _key(settings: TaskSettings) -> str | None:
    if name := settings.api_key_env:
        if not os.environ.get(name):
            raise UsageError(f"`tasks.api_key_env` names {name}, which is not set. Set it.")
        return os.environ[name]
    # OpenAI's client will not call even a local server without some key.
    if settings.api_base and str(settings.model).startswith("openai/"):
        return os.environ.get("OPENAI_API_KEY") or "none"
    return None


def _parse(reply: str, shape: type[_Shape]) -> _Shape | None:
    """The first object of this shape, past any thinking, fence or prose."""
    answer = reply.rpartition("</think>")[2] if reply.lstrip().startswith("<think>") else reply
    for start in _OBJECT_START.finditer(answer):
        try:
            _, end = json.JSONDecoder().raw_decode(answer, start.start())
            return shape.model_validate_json(answer[start.start() : end])
        except (ValueError, RecursionError):
            continue
    return None
