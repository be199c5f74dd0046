"""Exports a checkpoint as a folder with its weights, tokenizer, chat template and model card."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rftkit.console import printable
from rftkit.errors import RunError, UsageError
from rftkit.evaluation.checkpoint_snapshot import checkpoint_snapshot
from rftkit.export.readiness import latest_verdict, require_useful


def export_model(
    run_dir: Path, step: str | None, merged_as: str | None, output: Path, say: Callable[[str], None]
) -> None:
    """Write the adapter, or the base model with it merged in if `merged_as` names a dtype.

    With no `step` it takes the best, unless that is of no use.
    """
    which = "best" if step is None else step
    with checkpoint_snapshot(run_dir, which) as model, _new_folder(output) as folder:
        if step is None:
            require_useful(model)
        say(f"Exporting {model.base_model} as it was after step {model.step}.")
        # Importing transformers takes seconds, which a wrong step or folder should not wait for.
        from rftkit.export.contents import write_contents

        write_contents(model, merged_as, folder, say)
        say(printable(latest_verdict(model)))


@contextmanager
def _new_folder(output: Path) -> Iterator[Path]:
    """A folder whose files appear in `output` only once all of them are written."""
    scratch, is_new = output / ".partial", not output.exists()
    try:
        if not is_new and (output.is_file() or any(output.iterdir())):
            raise UsageError(f"{output} is already there. Name a new or empty folder.")
        scratch.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"Could not write {output}: {error.strerror}.") from None
    try:
        yield scratch
        for path in list(scratch.iterdir()):
            if path.is_file():  # safetensors makes its files private, whatever the umask.
                path.chmod(scratch.stat().st_mode & 0o666)
            path.rename(output / path.name)
    except OSError as error:
        raise RunError(f"Could not write {output}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # It stays unless it is empty.
                output.rmdir()
