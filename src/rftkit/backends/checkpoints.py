"""A run's checkpoints: one folder for each policy step, which is either whole or absent."""

import json
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rftkit.backends.integrity import ADAPTER_FILES, FORMAT_VERSION, MANIFEST, checksum_of, damage
from rftkit.errors import RunError, UsageError
from rftkit.files import flush, private_folder
from rftkit.store.ownership import Ownership


class DamagedCheckpoint(UsageError):
    """A checkpoint whose files are not as written. It is pickled as a plain `UsageError`."""

    def __init__(self, problem: str, recovery_advice: str) -> None:
        super().__init__(f"{problem} {recovery_advice}")
        self.problem = problem

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UsageError, (str(self),)


class Checkpoints:
    """Reads, writes and prunes checkpoints, but changes none once the run has lost its folder."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir.absolute()
        self._folder = self._run_dir / "checkpoints"
        self.ownership = Ownership(run_dir)

    def steps(self) -> list[int]:
        self.ownership.holds()  # a backend asks this first, and so learns which folder is its own
        return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

    def path(self, step: int) -> Path:
        return self._folder / f"{step:04d}"

    def open(self, step: int, only: Collection[str] = ()) -> Path:
        """The folder of a checkpoint that this release can read, whose files are as written.

        If `only` names some files, the others may be damaged.
        """
        if problem := damage(self.path(step), only):
            self.ownership.check()
            raise DamagedCheckpoint(problem, self._recovery_advice())
        return self.path(step)

    def whole_adapters(self) -> Iterator[int]:
        """The steps whose weights can still be used, newest first."""
        for step in reversed(self.steps()):
            if not damage(self.path(step), ADAPTER_FILES):
                yield step

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """A folder to fill, which becomes the checkpoint only once all of it is on disk."""
        scratch = self._folder / f".{step:04d}.partial"
        self.ownership.check()
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            private_folder(self._folder)
            scratch.mkdir()
            yield scratch
            digests = {path.name: checksum_of(path) for path in sorted(scratch.iterdir())}
            manifest = {"format_version": FORMAT_VERSION, "policy_step": step, "sha256": digests}
            (scratch / MANIFEST).write_text(json.dumps(manifest, indent=1))
            for path in (*scratch.iterdir(), scratch):
                flush(path)
            self.ownership.check()
            scratch.rename(self.path(step))
            flush(self._folder)
        except OSError as error:
            self.ownership.check()
            raise RunError(
                f"Cannot write a checkpoint in {self._folder}: {error}. "
                "Make room, then run the same command to go on."
            ) from error
        finally:
            if self.ownership.holds():
                shutil.rmtree(scratch, ignore_errors=True)

    def keep_only(self, steps: Collection[int]) -> None:
        self._delete_leftovers()
        for step in set(self.steps()) - set(steps):
            self.ownership.check()
            # Renamed first, so that an interrupted deletion does not look like a checkpoint.
            self.path(step).rename(self._folder / f".{step:04d}.deleted")
        self._delete_leftovers()

    def link(self, name: str, step: int) -> None:
        """Point `name` in the run folder at a checkpoint."""
        self.ownership.check()
        link, scratch = self._run_dir / name, self._run_dir / f".{name}"
        if not self.path(step).is_dir():
            self.open(step)  # which says that it is missing
        try:
            scratch.unlink(missing_ok=True)
            scratch.symlink_to(self.path(step).relative_to(self._run_dir), target_is_directory=True)
            if not link.is_symlink() and (link / MANIFEST).is_file():
                shutil.rmtree(link)  # the run was copied by a tool that follows links
            scratch.replace(link)
        except OSError as error:
            raise RunError(
                f"Cannot make the link {link}: {error.strerror}. Move away what has that name, or "
                "use a disk that takes symbolic links. Then run the same command to go on."
            ) from error

    def _recovery_advice(self) -> str:
        advice = (
            "Nothing has been deleted. Put back a whole copy, or with run.mirror go on from the "
            "mirror in an empty --run-dir."
        )
        if (step := next(self.whole_adapters(), None)) is None:
            return advice
        return (
            f"{advice} To go on from the last whole weights, start a new run with --run-dir and "
            f"--set train.init_adapter={self.path(step)}"
        )

    def _delete_leftovers(self) -> None:
        self.ownership.check()
        for leftover in self._folder.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)
