"""Asks a LiteLLM model for structured output."""

import asyncio
import json
import random
import re
from typing import TypeVar

import openai
from pydantic import BaseModel

from rftkit.errors import RunError
from rftkit.llm import Llm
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
        self._settings = settings
        model = str(settings.model)
        self._llm = Llm(model, settings.api_base, settings.api_key_env, "tasks.model =")

    async def ask(self, request: str, shape: type[_Shape]) -> _Shape:
        """A reply in this shape, or a `RunError` with the last thing that went wrong."""
        settings, problem = self._settings, ""
        for attempt in range(settings.retries + 1):
            try:
                reply = await self._complete(request, shape)
            except openai.OpenAIError as error:
                problem = self._llm.explain(error)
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
        response = await self._llm.complete(
            messages=[{"role": "user", "content": request}],
            response_format=shape,
            timeout=self._settings.timeout,
            max_retries=0,
        )
        return "".join(choice.message.content or "" for choice in response.choices[:1])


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
