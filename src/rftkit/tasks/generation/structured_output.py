"""Asks the model that generates tasks for a reply that fits a schema, with retries."""

import json
import re
from contextlib import suppress
from typing import TypeVar

import openai
from pydantic import BaseModel

from rftkit.errors import RunError
from rftkit.llm import Llm, retrying
from rftkit.tasks.settings import TaskSettings

_Schema = TypeVar("_Schema", bound=BaseModel)
# Statuses that asking again will not change, and the setting to look at.
_PERMANENT_ERRORS = {
    400: "`tasks.model`, which must support structured output",
    401: "the key in the environment",
    403: "the key in the environment",
    404: "`tasks.model` and `tasks.api_base`",
}


async def ask(llm: Llm, settings: TaskSettings, request: str, schema: type[_Schema]) -> _Schema:
    """A reply that fits the schema, or a `RunError` with the last thing that went wrong."""

    async def attempt() -> _Schema:
        messages = [{"role": "user", "content": request}]
        try:
            response = await llm.complete(
                messages=messages, response_format=schema, timeout=settings.timeout, max_retries=0
            )
        except openai.OpenAIError as error:
            if advice := _PERMANENT_ERRORS.get(getattr(error, "status_code", 0)):
                refusal = f"{settings.model} refused to write tasks. Check {advice}"
                raise RunError(f"{refusal}: {llm.explain(error)}") from None
            raise
        return _parse("".join(each.message.content or "" for each in response.choices[:1]), schema)

    try:
        return await retrying(settings.retries, openai.OpenAIError, ValueError)(attempt)
    except (openai.OpenAIError, ValueError) as error:
        problem = llm.explain(error)
    raise RunError(f"{settings.model} wrote no tasks in {settings.retries + 1} attempts: {problem}")


def _parse(reply: str, schema: type[_Schema]) -> _Schema:
    """The first object that fits the schema, past any thinking, Markdown fence or prose."""
    answer = reply.rpartition("</think>")[2] if reply.lstrip().startswith("<think>") else reply
    for start in re.finditer(r'\{\s*"', answer):
        with suppress(ValueError, RecursionError):
            _, end = json.JSONDecoder().raw_decode(answer, start.start())
            return schema.model_validate_json(answer[start.start() : end])
    raise ValueError(
        f"its reply was {reply[:300]!r}, not the JSON that was asked for. Choose a "
        "`tasks.model` that supports structured output, or a smaller `tasks.batch_size`."
    )
