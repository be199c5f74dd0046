"""A run's checkpoints: one folder for each policy step, which is either whole or absent."""

import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rftkit.errors import RunError, UsageError

FORMAT_VERSION = 1
_MANIFEST = "rftkit.json"


class Checkpoints:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._folder = run_dir / "checkpoints"

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

    def path(self, step: int) -> Path:
        return self._folder / f"{step:04d}"

    def open(self, step: int) -> Path:
        """The folder of a checkpoint that this release can read."""
        path = self.path(step)
        try:
            version = int(json.loads((path / _MANIFEST).read_bytes())["format_version"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UsageError(f"The checkpoint {path} is missing or damaged.") from None
        if version > FORMAT_VERSION:
            raise UsageError(
                f"The checkpoint {path} has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade rftkit."
            )
        return path

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """A folder to fill, which becomes the checkpoint only once all of it is on disk."""
        scratch = self._folder / f".{step:04d}.partial"
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            yield scratch
            manifest = {"format_version": FORMAT_VERSION, "policy_step": step}
            (scratch / _MANIFEST).write_text(json.dumps(manifest))
            for path in (*scratch.iterdir(), scratch):
                _flush(path)
            scratch.rename(self.path(step))
            _flush(self._folder)
        except OSError as error:
            raise RunError(
                f"Cannot write a checkpoint in {self._folder}: {error}. "
                "Make room, then run the same command to go on."
            ) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def keep_only(self, steps: Collection[int]) -> None:
        self._sweep()
        for step in set(self.steps()) - set(steps):
            # Renamed first, so that an interrupted deletion does not look like a checkpoint.
            self.path(step).rename(self._folder / f".{step:04d}.deleted")
        self._sweep()

    def link(self, name: str, step: int) -> None:
        """Point `name` in the run folder at a checkpoint, if the backend keeps it here."""
        if self.path(step).is_dir():
            scratch = self._run_dir / f".{name}"
            scratch.unlink(missing_ok=True)
            scratch.symlink_to(self.path(step).relative_to(self._run_dir), target_is_directory=True)
            link = self._run_dir / name
            if not link.is_symlink() and (link / _MANIFEST).is_file():
                shutil.rmtree(link)  # the run was copied by a tool that follows links
            scratch.replace(link)

    def _sweep(self) -> None:
        for leftover in self._folder.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
