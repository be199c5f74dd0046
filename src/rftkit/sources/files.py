"""Lists and opens files, on disk or on S3, and unpacks them as they are read."""

import gzip
import io
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal

from rftkit import s3
from rftkit.errors import UsageError
from rftkit.store.database import FILE_NAME

MAX_BYTES = 2 * 2**30

Kind = Literal["task", "transcript", "feedback"]
_PLACES = {
    "task": "Tasks come from a file, s3:// or hf://",
    "transcript": "Transcripts come from a file, a folder, s3:// or hf://",
    "feedback": "Feedback comes from a file, s3:// or hf://",
}
_COPIED_AT_ONCE = 2**24


class Files:
    """Files by their `s3://` addresses or their paths from `root`. `kind` is what they hold."""

    def __init__(self, root: Path, kind: Kind) -> None:
        self._prefix = "" if root == Path() else str(root)
        self._kind = kind

    def location(self, name: str) -> str:
        """The name as it would be given from the working directory."""
        if "://" in name:
            return name
        # There may be a million of them, and pathlib is slow.
        return os.path.join(self._prefix, os.path.expanduser(name))  # noqa: PTH111, PTH118

    def is_run(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self.location(name), FILE_NAME))  # noqa: PTH113, PTH118

    def under(self, name: str, is_wanted: Callable[[str], bool]) -> Iterator[str]:
        """The wanted files and the runs in a folder, by name, or else the one that is named.

        It lists only as far as it is read.
        """
        if name.startswith(s3.SCHEME) and not is_wanted(name):
            yield from self._objects(name, is_wanted)
        elif Path(self.location(name)).is_dir() and not self.is_run(name):
            yield from self._paths(name, is_wanted)
        else:
            yield name

    def children(self, folder: str) -> Iterator[str]:
        """The names directly in a folder or under a prefix. Those of folders end in a slash."""
        if not folder.startswith(s3.SCHEME):
            yield from (f"{name}/" if is_dir else name for name, is_dir in self._entries(folder))
            return
        bucket, key = s3.bucket_and_key(folder)
        prefix = _as_prefix(key)
        with _asking_s3(f"list {folder}", "s3:ListBucket"):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
                keys = [each["Prefix"] for each in page.get("CommonPrefixes", ())]
                keys += [each["Key"] for each in page.get("Contents", ())]
                yield from (each.removeprefix(prefix) for each in keys)

    @contextmanager
    def open(self, name: str) -> Iterator[io.BufferedReader]:
        """The file's content, unpacked. Whatever goes wrong in reading it is a `UsageError`."""
        opening = self._from_s3 if name.startswith(s3.SCHEME) else self._from_disk
        with opening(name) as packed:
            try:
                yield _unpacked(packed, name)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UsageError(
                    f"{name} is a damaged gzip file ({error}). Copy it again."
                ) from None

    @cached_property
    def _client(self) -> Any:
        return s3.open_client()

    def _entries(self, folder: str) -> list[tuple[str, bool]]:
        try:
            with os.scandir(self.location(folder)) as listed:
                return sorted((each.name, each.is_dir(follow_symlinks=False)) for each in listed)
        except OSError as error:
            raise UsageError(f"Cannot list {self.location(folder)}: {error.strerror}.") from None

    def _paths(self, folder: str, is_wanted: Callable[[str], bool]) -> Iterator[str]:
        # Making a Path of each name would take longer than listing them.
        prefix = str(Path(folder, "_")).removesuffix("_")
        for name, is_folder in self._entries(folder):
            if is_folder and not name.startswith("."):
                yield from self.under(prefix + name, is_wanted)
            elif is_wanted(name):
                yield prefix + name

    def _objects(self, address: str, is_wanted: Callable[[str], bool]) -> Iterator[str]:
        bucket, key = s3.bucket_and_key(address)
        folder = _as_prefix(key)
        is_empty = True
        with _asking_s3(f"list {address}", "s3:ListBucket"):
            pages = self._client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=folder):
                for each in page.get("Contents", ()):
                    is_empty = False
                    if is_wanted(each["Key"]):
                        yield f"{s3.SCHEME}{bucket}/{each['Key']}"
            if is_empty and key != folder:
                first = self._client.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
                if any(each["Key"] == key for each in first.get("Contents", ())):
                    yield address

    @contextmanager
    def _from_s3(self, name: str) -> Iterator[io.BufferedReader]:
        bucket, key = s3.bucket_and_key(name)
        if not key or key.endswith("/"):
            raise UsageError(f"{name} is not a file. Name one, as in s3://bucket/tasks.jsonl")
        with _asking_s3(f"read {name}", "s3:GetObject"):
            reply = self._client.get_object(Bucket=bucket, Key=key)
            with closing(reply["Body"]) as body:
                yield io.BufferedReader(body)

    @contextmanager
    def _from_disk(self, name: str) -> Iterator[io.BufferedReader]:
        if "://" in name:
            raise UsageError(f"{_PLACES[self._kind]}. Download {name} first.")
        path = Path(self.location(name))
        try:
            with path.open("rb") as file:
                yield file
        except FileNotFoundError:
            hint = "Check its path."
            if re.fullmatch(r"[\w-]+/[\w-]+", name):
                hint = f"For a Hugging Face dataset, write hf://{name}"
            raise UsageError(
                f"The {self._kind} file {path.absolute()} does not exist. {hint}"
            ) from None
        except OSError as error:
            raise UsageError(
                f"Cannot read the {self._kind} file {path}: {error.strerror}."
            ) from None


def _as_prefix(key: str) -> str:
    return key.rstrip("/") + "/" if key else ""


@contextmanager
def _asking_s3(action: str, permission: str) -> Iterator[None]:
    try:
        with s3.translating_errors():
            yield
    except s3.S3Error as error:
        raise UsageError(
            f"Cannot {action}: {error}. Check the address, and that your AWS credentials allow "
            f"{permission} on it."
        ) from None


def _unpacked(file: io.BufferedReader, name: str) -> io.BufferedReader:
    if file.peek().startswith(b"\x1f\x8b"):
        file = io.BufferedReader(gzip.GzipFile(fileobj=file))
    if file.peek().startswith(b"\x28\xb5\x2f\xfd"):
        raise UsageError(f"{name} is compressed with Zstandard. Unpack it, or use gzip.")
    if file.peek().startswith(b"version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return file


@contextmanager
def seekable(file: IO[bytes], check: Callable[[int], None]) -> Iterator[IO[bytes]]:
    """The file itself if it is a plain one on disk, or else a private copy. `check` gets its size.

    A large copy is on disk, so that one which `check` refuses does not fill the memory first.
    """
    if isinstance(getattr(file, "raw", None), io.FileIO):
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode):
            check(status.st_size)
            yield file
            return
    with tempfile.SpooledTemporaryFile(4 * _COPIED_AT_ONCE) as copy:
        while chunk := file.read(_COPIED_AT_ONCE):
            check(copy.tell() + len(chunk))
            copy.write(chunk)
        copy.seek(0)
        yield copy


def check_size(size: int, name: str) -> None:
    """Refuses more than may be held in memory at once."""
    if size > MAX_BYTES:
        raise UsageError(
            f"{name} holds more than {MAX_BYTES / 2**30:g} GiB, the most that is read at once. "
            "Train on a sample of it, or move large cells to files that the agent opens."
        )
