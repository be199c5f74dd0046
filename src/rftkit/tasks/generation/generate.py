"""Generates tasks from a description or an MCP server, and saves them as task files."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from rftkit.errors import UsageError
from rftkit.llm import Llm
from rftkit.tasks.agents.answers import normalized
from rftkit.tasks.generation.drafts import Draft, open_draft, write, write_splits
from rftkit.tasks.settings import TaskSettings

# These import openai and mcp, which is slow.
if TYPE_CHECKING:
    from rftkit.tasks.agents.toolbox import Toolbox
    from rftkit.tasks.generation.writer import TaskWriter


@dataclass(frozen=True, slots=True)
class GeneratedFiles:
    """The task files that were generated, and the system prompt that their rows share."""

    train: Path
    validation: Path | None
    system_prompt: str
    warnings: list[str]


async def generate_tasks(
    settings: TaskSettings,
    folder: Path,
    *,
    seed: int,
    root: Path = Path(),
    progress: Callable[[int], None] = lambda done: None,
) -> GeneratedFiles:
    """Write `train.jsonl` and `validation.jsonl` in `folder`, or finish or reuse those there.

    An MCP server's command is run in `root`.
    """
    train, validation = folder / "train.jsonl", folder / "validation.jsonl"
    record, saving = folder / "generation.json", asyncio.Lock()

    async def save() -> None:
        async with saving:
            await asyncio.to_thread(write, record, draft.model_dump_json(indent=2).encode())
        progress(len(draft.inputs))

    async with AsyncExitStack() as stack:
        wanted, toolbox = Draft(description=settings.description or "", count=settings.count), None
        if settings.mcp:
            from rftkit.tasks.agents.toolbox import Toolbox

            toolbox = await stack.enter_async_context(Toolbox(settings, root))
            wanted.tools = list(toolbox.tools)
        draft = await asyncio.to_thread(open_draft, wanted, record, [train, validation])
        if not train.exists():
            writer = await asyncio.to_thread(_writer, settings, draft, seed, toolbox)
            await _complete_draft(draft, writer, settings, save)
            await asyncio.to_thread(write_splits, draft, settings, seed, train, validation)
    held = validation if validation.exists() else None
    return GeneratedFiles(train, held, draft.system_prompt, _warnings(draft, settings, toolbox))


def _writer(
    settings: TaskSettings, draft: Draft, seed: int, toolbox: "Toolbox | None"
) -> "TaskWriter":
    if not settings.model:
        raise UsageError(
            "Writing tasks needs a model. Set `tasks.model` to a LiteLLM name such as "
            "'openai/gpt-4.1'."
        )
    llm = Llm(settings, "tasks.model =")
    if toolbox:
        from rftkit.tasks.generation.tool_writer import ToolWriter

        return ToolWriter(llm, settings, draft, seed, toolbox)
    from rftkit.tasks.generation.writer import TaskWriter

    return TaskWriter(llm, settings, draft, seed)


async def _complete_draft(
    draft: Draft, writer: "TaskWriter", settings: TaskSettings, save: Callable[[], Awaitable[None]]
) -> None:
    """Ask for batches of tasks until there are enough, or the model only repeats itself."""
    seen = set(map(normalized, draft.inputs))
    batches = count(len(draft.inputs) // writer.batch_size + 1)

    async def add_batch(size: int) -> None:
        for row in await writer.rows(size, next(batches)):
            text = row.pop("prompt").strip()
            if (key := normalized(text)) and key not in seen and len(draft.inputs) < draft.count:
                seen.add(key)
                draft.inputs.append(text)
                draft.columns |= {text: row} if row else {}
        await save()

    if not draft.system_prompt:
        draft.system_prompt = await writer.system_prompt()
        await save()
    empty_rounds = 0
    while (missing := draft.count - len(draft.inputs)) and empty_rounds <= settings.retries:
        starts = range(0, missing, writer.batch_size)[: settings.concurrency]
        # A few spare inputs cost less than another round to replace the duplicates.
        adding = [add_batch(min(writer.batch_size, missing - start + 2)) for start in starts]
        for error in filter(None, await asyncio.gather(*adding, return_exceptions=True)):
            raise error
        empty_rounds = empty_rounds + 1 if draft.count - len(draft.inputs) == missing else 0


def _warnings(draft: Draft, settings: TaskSettings, toolbox: "Toolbox | None") -> list[str]:
    warnings = []
    if len(draft.inputs) < draft.count:
        warnings.append(
            f"Only {len(draft.inputs)} of {draft.count} tasks were written, as the model kept "
            "repeating itself. Try a stronger `tasks.model` or a broader description."
        )
    if toolbox and toolbox.withheld and not settings.mcp_tools:
        warnings.append(
            f"Not marked read-only, and so not used: {', '.join(toolbox.withheld[:50])}. To "
            "choose the tools yourself, list them in tasks.mcp_tools or with --mcp-tool."
        )
    if toolbox and not any("answer" in row for row in draft.columns.values()):
        warnings.append(
            "No task has an answer that a tool returned, so only the judge can score them. Check "
            "that the tools work, or try a stronger `tasks.model`."
        )
    return warnings
