"""`rftkit tasks`: see a task file as training will, or have one written."""

import asyncio
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rftkit.cli.options import warn
from rftkit.console import printable_json
from rftkit.errors import UsageError


def show(
    file: Annotated[str, Argument(help="A file, s3://bucket/key or hf://owner/name.")],
    prompt_column: Annotated[
        str | None, Option(help="The prompt's column, if it is not named 'prompt'.")
    ] = None,
    limit: Annotated[int | None, Option(min=0, help="Print only this many rows.")] = None,
    encoding: Annotated[str | None, Option(help="The file's encoding, such as cp1250.")] = None,
) -> None:
    """Print the rows as training reads them, as JSON Lines."""
    import orjson

    from rftkit.tasks import read_rows

    read = read_rows(file, prompt_column=prompt_column, encoding=encoding)
    first = read.prompt_column
    for row in islice(read.rows, limit):
        # The prompt, then the rest by name, so that two files with the same tasks print the same.
        cells = {
            key: orjson.Fragment(orjson.dumps(row[key], option=orjson.OPT_SORT_KEYS))
            for key in sorted(row, key=lambda key: (key != first, key))
        }
        line = orjson.dumps(cells, option=orjson.OPT_APPEND_NEWLINE)
        sys.stdout.buffer.write(printable_json(line))
    sys.stdout.flush()
    warn(*read.warnings)


def generate(
    model: Annotated[str, Option(help="The LiteLLM model that writes the tasks.")],
    description: Annotated[
        str | None, Argument(help="What the model should learn to do. Optional with --mcp.")
    ] = None,
    mcp: Annotated[
        str | None,
        Option(metavar="SERVER", help="An MCP server's URL, or its command in quotes."),
    ] = None,
    mcp_tool: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A tool to use, in place of the read-only ones. Repeatable."),
    ] = None,
    mcp_key_env: Annotated[
        str | None, Option(help="The variable with the MCP server's bearer token.")
    ] = None,
    out: Annotated[Path, Option(help="The folder for the files.")] = Path("tasks"),
    count: Annotated[int, Option(help="How many tasks in all.")] = 100,
    validation_fraction: Annotated[float, Option(help="The share to hold out.")] = 0.2,
    api_base: Annotated[str | None, Option(help="The URL of your own server.")] = None,
    api_key_env: Annotated[
        str | None, Option(help="The variable with the key, if not the provider's usual.")
    ] = None,
    batch_size: Annotated[int, Option(help="Tasks per request.")] = 20,
    seed: Annotated[int, Option(help="Decides which tasks are held out.")] = 0,
) -> None:
    """Write task files from a description or an MCP server's tools, and print their paths."""
    from pydantic import ValidationError
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from rftkit.tasks import TaskSettings, generate_tasks

    if description is None and mcp is None:
        raise UsageError("Say what the tasks are about: give a description, --mcp, or both.")
    try:
        settings = TaskSettings(
            description=description,
            mcp=mcp,
            mcp_tools=mcp_tool or None,
            mcp_key_env=mcp_key_env,
            model=model,
            count=count,
            validation_fraction=validation_fraction,
            api_base=api_base,
            api_key_env=api_key_env,
            batch_size=batch_size,
        )
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(next(iter(problem["loc"]), "options")).replace("_", "-")
        why = problem["msg"].removeprefix("Value error, ")
        raise UsageError(f"Invalid {name}: {why}.") from None

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        job = bar.add_task("Writing tasks", total=count)
        writing = generate_tasks(
            settings, out, seed=seed, progress=lambda done: bar.update(job, completed=done)
        )
        generated = asyncio.run(writing)
    for path in filter(None, (generated.train, generated.validation)):
        print(path)
    warn(*generated.warnings)
