"""Asks a model for a system prompt and varied inputs, from a description of the job."""

import random
from typing import Annotated

from pydantic import BaseModel, StringConstraints

from rftkit.llm import Llm
from rftkit.records import Json
from rftkit.tasks.generation.drafts import Draft
from rftkit.tasks.generation.structured_output import ask
from rftkit.tasks.settings import TaskSettings

_EXAMPLES_TO_AVOID = 30
_ANGLES = (
    "everyday cases",
    "short, blunt inputs",
    "long, detailed inputs",
    "unusual subjects",
    "hard cases, where a careless answer would be wrong",
    "informal or messy writing",
    "edge cases",
)
_SYSTEM_PROMPT_REQUEST = """\
A language model will be trained for this job:

<job>
{description}
</job>

Write the system prompt that it will be given: a few plain sentences that say what to do with \
the user's message and what a good reply looks like. Reply with JSON: {{"system_prompt": "..."}}"""
_INPUTS_REQUEST = """\
A language model has this job:

<job>
{description}
</job>

Write {count} messages that users might send it. Write each as the user would, complete in \
itself, with no answer and no numbering. Vary the subject, length, tone and difficulty. In batch \
{batch}, lean towards {angle}.{avoid}

Reply with JSON: {{"inputs": ["...", "..."]}}"""


class SystemPrompt(BaseModel):
    system_prompt: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Inputs(BaseModel):
    inputs: list[str]


class TaskWriter:
    """Writes tasks for `draft`, at most `batch_size` at a time."""

    def __init__(self, llm: Llm, settings: TaskSettings, draft: Draft, seed: int) -> None:
        self._llm, self._settings, self._draft = llm, settings, draft
        self._rng = random.Random(f"{seed} {len(draft.inputs)}")
        self.batch_size = settings.batch_size

    async def system_prompt(self) -> str:
        request = _SYSTEM_PROMPT_REQUEST.format(description=self._job())
        return (await ask(self._llm, self._settings, request, SystemPrompt)).system_prompt

    async def rows(self, size: int, batch: int) -> list[Json]:
        """The rows of the batch with this number, which counts from 1."""
        request = _INPUTS_REQUEST.format(
            description=self._job(),
            count=size,
            batch=batch,
            angle=self._angle(batch),
            avoid=self._avoid(),
        )
        written = await ask(self._llm, self._settings, request, Inputs)
        return [{"prompt": text} for text in written.inputs]

    def _job(self) -> str:
        return self._draft.description

    def _angle(self, batch: int) -> str:
        return _ANGLES[(batch - 1) % len(_ANGLES)]

    def _avoid(self) -> str:
        inputs = self._draft.inputs
        known = self._rng.sample(inputs, min(_EXAMPLES_TO_AVOID, len(inputs)))
        listed = "".join(f"\n- {' '.join(text.split())[:120]}" for text in known)
        return listed and f"\n\nThese exist already, so write different ones:{listed}"
