"""Exports a run's rollouts as JSON Lines or Parquet."""

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from rftkit.console import printable_json
from rftkit.errors import RunError, UsageError
from rftkit.files import make_output_private, replacing
from rftkit.store import Store
from rftkit.store.json_lines import rollout_lines, transition_lines


def export_rollouts(run_dir: Path, format_: str, output: Path | None) -> None:
    """Write them as jsonl, transitions or parquet, to `output` or else to standard output."""
    with Store.read(run_dir) as store:
        lines = transition_lines(store) if format_ == "transitions" else rollout_lines(store)
        if output is None:
            _print(lines)
            return
        if output.resolve().parent == run_dir.resolve() and output.name.startswith("store."):
            raise UsageError(f"{output} would overwrite the run's store. Choose another --output.")
        try:
            with ExitStack() as files:
                file = _open(output, files)
                if format_ == "parquet":
                    from rftkit.export.parquet import write_parquet

                    write_parquet(store, file)
                else:
                    file.writelines(lines)
        except OSError as error:
            raise RunError(f"Could not write {output}: {error.strerror or error}.") from None


def _print(lines: Iterable[bytes]) -> None:
    make_output_private()
    try:
        sys.stdout.buffer.writelines(map(printable_json, lines))
        sys.stdout.buffer.flush()
    except OSError as error:
        # Otherwise Python would try again to flush as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # As from `| head`, which has all it wants.
            raise RunError(f"Could not write the export: {error.strerror}.") from None


def _open(output: Path, files: ExitStack) -> BinaryIO:
    if output.is_fifo() or output.is_char_device():  # As /dev/stdout, which must stay what it is.
        return files.enter_context(output.open("wb"))
    try:
        if output.exists():
            output.open("ab").close()  # A rename would not stop at a read-only file.
        return files.enter_context(replacing(output))
    except OSError as error:
        raise UsageError(f"Could not write {output}: {error.strerror}.") from None
