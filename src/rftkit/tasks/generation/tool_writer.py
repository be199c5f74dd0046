"""Has a model try an MCP server's tools, and then write a task whose answer they returned."""

import json
from typing import Annotated

from pydantic import BaseModel, BeforeValidator

from rftkit.chat.messages import parsed_arguments
from rftkit.errors import RunError
from rftkit.llm import Llm
from rftkit.records import Json
from rftkit.tasks.agents.answers import ANSWER_FORMAT, mentions
from rftkit.tasks.agents.toolbox import Toolbox, ToolResult
from rftkit.tasks.generation.drafts import Draft
from rftkit.tasks.generation.structured_output import ask
from rftkit.tasks.generation.writer import TaskWriter
from rftkit.tasks.settings import TaskSettings

_LONGEST_CHAIN, _SPARE_CALLS = 3, 2
_LONGEST_ANSWER = 100
_CONTEXT = """\
You are preparing task {number} for a language model that has this job:

<job>
{job}
</job>{avoid}

The calls that you have made for this task:
<calls>
{calls}
</calls>

"""
_CALL_REQUEST = """\
Gather real data for the task, in a chain of about {length} calls that includes {tool}. Let each \
call build on the earlier results, and look at things that the existing tasks do not.

Reply with JSON for the next call, with its arguments as a JSON object inside a string: \
{{"tool": "...", "arguments": "{{...}}"}}. If no call would help, leave the tool empty."""
_TASK_REQUEST = """\
Write one message that a user might send, which takes calls like these to answer. Write it as the \
user would: complete in itself, naming no tool and not giving the answer away. Lean towards \
{angle}. If you can, ask for a single fact that will not change over time, and give it as the \
answer: a few words or a number, exactly as a result has it. Otherwise leave the answer empty.

Reply with JSON: {{"prompt": "...", "answer": "..."}}"""


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


# Strict structured output allows no free-form object, but a model that is not held to it sends one.
_Text = Annotated[str, BeforeValidator(_as_text)]


class NextCall(BaseModel):
    tool: _Text
    arguments: _Text


class WrittenTask(BaseModel):
    prompt: str
    answer: _Text


_Chain = list[tuple[NextCall, ToolResult]]


class ToolWriter(TaskWriter):
    """Writes one task from each chain of calls. The chains take the tools and lengths in turn."""

    def __init__(
        self, llm: Llm, settings: TaskSettings, draft: Draft, seed: int, toolbox: Toolbox
    ) -> None:
        super().__init__(llm, settings, draft, seed)
        self._toolbox, self.batch_size = toolbox, 1

    async def system_prompt(self) -> str:
        return f"{await super().system_prompt()}\n{ANSWER_FORMAT}"

    async def rows(self, size: int, batch: int) -> list[Json]:
        avoid = self._avoid()
        chain = await self._explore(batch, avoid)
        request = self._context(batch, avoid, chain) + _TASK_REQUEST.format(
            angle=self._angle(batch)
        )
        task = await ask(self._llm, self._settings, request, WrittenTask)
        row: Json = {"prompt": task.prompt}
        ran = [(call, result) for call, result in chain if not result.failed]
        if _is_checkable(task, [result.text for _, result in ran]):
            row["answer"] = task.answer.strip()
        return [row | {"calls": [f"{call.tool} {call.arguments}" for call, _ in ran]}]

    async def _explore(self, number: int, avoid: str) -> _Chain:
        names, chain = list(self._toolbox.tools), _Chain()
        lap, place = divmod(number - 1, len(names))
        length = 1 + (lap + place) % _LONGEST_CHAIN
        wanted = _CALL_REQUEST.format(length=length, tool=names[place])
        # The spare calls mend a mistake, or find the ids that the wanted tool needs.
        while len(chain) < length + _SPARE_CALLS:
            request = self._context(number, avoid, chain) + wanted
            call = await ask(self._llm, self._settings, request, NextCall)
            if not call.tool:
                break
            try:
                result = await self._toolbox.call(call.tool, parsed_arguments(call.model_dump()))
            except ConnectionError as error:
                raise RunError(f"{error}. Run the same command to go on.") from None
            chain.append((call, result))
            ran = [call.tool for call, result in chain if not result.failed]
            if len(ran) >= length and names[place] in ran:
                break
        return chain

    def _job(self) -> str:
        tools = (
            json.dumps(t["function"], ensure_ascii=False) for t in self._toolbox.tools.values()
        )
        parts = [super()._job(), self._toolbox.instructions, "It can call these tools:", *tools]
        return "\n".join(filter(None, parts))

    def _context(self, number: int, avoid: str, chain: _Chain) -> str:
        made = ({**call.model_dump(), "result": result.text} for call, result in chain)
        calls = "\n".join(json.dumps(each, ensure_ascii=False) for each in made)
        return _CONTEXT.format(number=number, job=self._job(), avoid=avoid, calls=calls)


def _is_checkable(task: WrittenTask, results: list[str]) -> bool:
    """Whether the answer is short, came from a tool, and cannot be copied from the prompt."""
    answer = task.answer.strip()
    # A result in JSON may have escaped it.
    spellings = (answer, json.dumps(answer)[1:-1])
    is_found = any(mentions(result, each) for result in results for each in spellings)
    is_short = len(answer) <= _LONGEST_ANSWER and "\n" not in answer
    return is_short and is_found and not mentions(task.prompt, answer)
