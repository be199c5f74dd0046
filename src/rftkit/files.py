"""Files that are private or replaced whole, and the limit on how many may be open."""

import os
import shutil
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import UnsupportedOperation
from pathlib import Path
from typing import BinaryIO

from rftkit.errors import RunError

_OPEN_FILES = 10_240  # the most that macOS grants


def make_private(file: Path | int) -> None:
    """Takes away the access of other users to a file or folder, which may be given open."""
    # Somebody else may own it, or its disk may have no permissions.
    with suppress(OSError):
        mode = os.stat(file).st_mode  # noqa: PTH116
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            os.chmod(file, stat.S_IMODE(mode) & ~0o077)  # noqa: PTH101


def make_output_private() -> None:
    """Does so to the file that a shell's `>` has made of standard output."""
    with suppress(UnsupportedOperation):
        make_private(sys.stdout.fileno())


def private_folder(path: Path) -> None:
    """Makes a folder that only its owner can enter, unless it is there."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, private: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk.

    Unless it is `private` to its owner, it keeps the mode of the file that it replaces.
    """
    target = path.resolve()
    scratch = target.parent / f".rftkit-{os.getpid()}.partial"
    scratch.unlink(missing_ok=True)
    scratch.touch(0o600 if private else 0o666, exist_ok=False)
    try:
        with scratch.open("wb") as file:
            if target.exists() and not private:
                shutil.copymode(target, scratch)
            yield file
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def save_in_run(path: Path, pieces: Iterable[bytes]) -> None:
    """Writes a private file of a run, whole or not at all."""
    try:
        private_folder(path.parent)
        with replacing(path) as file:
            file.writelines(pieces)
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. Mend that and run the same command."
        ) from None


def raise_open_file_limit() -> None:
    """A rollout holds up to three sockets, and the usual limit is 256 or 1,024 open files."""
    with suppress(ImportError, ValueError, OSError):
        from resource import RLIMIT_NOFILE, getrlimit, setrlimit

        soft, hard = getrlimit(RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            setrlimit(RLIMIT_NOFILE, (hard if 0 <= hard < _OPEN_FILES else _OPEN_FILES, hard))
