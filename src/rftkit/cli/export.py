"""`rftkit export`: a run's records, for other tools."""

import os
import sys
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rftkit.errors import RunError, UsageError


class Format(str, Enum):
    JSONL = "jsonl"
    TRANSITIONS = "transitions"


def export(
    run_dir: Annotated[Path, typer.Argument(metavar="DIR", help="The run's folder.")],
    format_: Annotated[
        Format, typer.Option("--format", help="jsonl: a line per rollout. transitions: per turn.")
    ] = Format.JSONL,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A file to write.", show_default="standard output"),
    ] = None,
) -> None:
    """Write out a run's rollouts. The run may still be going."""
    from rftkit.store import Store
    from rftkit.store.export import rollout_lines, transition_lines

    with Store.read(run_dir) as store:
        lines = rollout_lines(store) if format_ is Format.JSONL else transition_lines(store)
        if output is None:
            _print(lines)
        elif output.resolve().parent == run_dir.resolve() and output.name.startswith("store."):
            raise UsageError(f"{output} would overwrite the run's store. Choose another --output.")
        else:
            _save(lines, output)


def _print(lines: Iterable[bytes]) -> None:
    try:
        sys.stdout.buffer.writelines(lines)
        sys.stdout.buffer.flush()
    except OSError as error:
        # Otherwise Python would try again to flush as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # As from `| head`, which has all it wants.
            raise RunError(f"Could not write the export: {error.strerror}.") from None


def _save(lines: Iterable[bytes], output: Path) -> None:
    try:
        file = output.open("wb")
    except OSError as error:
        raise UsageError(f"Could not write {output}: {error.strerror}.") from None
    try:
        with file:
            file.writelines(lines)
    except OSError as error:
        raise RunError(f"{output} is incomplete: {error.strerror}.") from None
