"""The files of generated tasks: a record of the work so far, and then the two splits."""

from pathlib import Path

import orjson
from pydantic import BaseModel, ValidationError

from rftkit.errors import RunError, UsageError
from rftkit.files import replacing
from rftkit.records import Json
from rftkit.tasks.settings import TaskSettings
from rftkit.tasks.splits import hold_out

_DEFAULT_FRACTION = 0.2


class Draft(BaseModel):
    """What has been generated so far. It is saved after every batch, since each is paid for.

    `columns` has the rest of an input's row. `tools` are those of the MCP server, if there is one.
    """

    description: str
    count: int
    tools: list[str] = []
    system_prompt: str = ""
    inputs: list[str] = []
    columns: dict[str, Json] = {}


def open_draft(wanted: Draft, record: Path, outputs: list[Path]) -> Draft:
    """The saved draft of what is `wanted`, or that. Other people's files are left alone."""
    elsewhere = "Use another folder, or delete this one to have the tasks written again."
    if not record.exists():
        for path in filter(Path.exists, outputs):
            raise UsageError(f"{path} exists and was not generated here. Use another folder.")
        return wanted
    try:
        draft = Draft.model_validate_json(record.read_bytes())
    except (ValidationError, OSError):
        raise UsageError(f"{record} is damaged. {elsewhere}") from None
    if (draft.description.split(), draft.count) != (wanted.description.split(), wanted.count):
        raise UsageError(
            f"{record.parent} holds {draft.count} tasks for {draft.description[:200]!r}, and the "
            f"description or the count has changed. {elsewhere}"
        )
    if not set(draft.tools) <= set(wanted.tools) or (wanted.tools and not draft.tools):
        raise UsageError(
            f"{record.parent} holds tasks that were written for other tools "
            f"({', '.join(draft.tools) or 'none'}). {elsewhere}"
        )
    return draft


def write_splits(
    draft: Draft, settings: TaskSettings, seed: int, train: Path, validation: Path
) -> None:
    if len(draft.inputs) < 2:
        raise RunError(
            f"{settings.model} wrote fewer than two different tasks: {draft.inputs}. "
            "Choose a stronger `tasks.model`."
        )
    rows = [
        {"prompt": text, "system_prompt": draft.system_prompt, **draft.columns.get(text, {})}
        for text in draft.inputs
    ]
    lines, held = [orjson.dumps(row) + b"\n" for row in rows], set()
    if not settings.validation and settings.validation_fraction != 0:
        held = hold_out(rows, "prompt", settings.validation_fraction or _DEFAULT_FRACTION, seed)
        write(validation, b"".join(lines[index] for index in sorted(held)))
    # The training file comes last, because it marks the work as done.
    write(train, b"".join(line for index, line in enumerate(lines) if index not in held))


def write(path: Path, data: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, private=False) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
