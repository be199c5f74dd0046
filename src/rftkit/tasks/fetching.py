"""Fetches a file of tasks, transcripts or feedback from disk or S3, and unpacks it."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rftkit.errors import UsageError

MAX_BYTES = 2 * 2**30

Kind = Literal["task", "transcript", "feedback"]
_PLACES = {
    "task": "Tasks come from a file, s3:// or hf://",
    "transcript": "Transcripts come from a file, a folder or s3://",
    "feedback": "Feedback comes from a file or s3://",
}


def fetch(source: str, root: Path, kind: Kind) -> bytes:
    """The content of a file under `root` or of an `s3://` object. `kind` is what it holds."""
    data = _from_s3(source) if source.startswith("s3://") else _from_disk(source, root, kind)
    data = _gunzipped(data, source)
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        raise UsageError(f"{source} is compressed with Zstandard. Unpack it, or use gzip.")
    if data.startswith(b"version https://git-lfs"):
        raise UsageError(f"{source} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    return data


def _from_disk(source: str, root: Path, kind: str) -> bytes:
    if "://" in source:
        raise UsageError(f"{_PLACES[kind]}. Download {source} first.")
    path = root / Path(source).expanduser()
    try:
        with path.open("rb") as file:
            check_size(path.stat().st_size, source)
            return b"".join(_chunks(file, source))
    except FileNotFoundError:
        is_dataset = kind == "task" and re.fullmatch(r"[\w-]+/[\w-]+", source)
        hint = (
            f"For a Hugging Face dataset, write hf://{source}" if is_dataset else "Check its path."
        )
        raise UsageError(f"The {kind} file {path.absolute()} does not exist. {hint}") from None
    except OSError as error:
        raise UsageError(f"Cannot read the {kind} file {path}: {error.strerror}.") from None


def _from_s3(source: str) -> bytes:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, key = source.removeprefix("s3://").partition("/")
    if not key or key.endswith("/"):
        raise UsageError(f"{source} is not a file. Name one, as in s3://bucket/tasks.jsonl")
    try:
        # The default session is not safe to share with the agent's threads.
        reply = boto3.Session().client("s3").get_object(Bucket=bucket, Key=key)
        check_size(reply["ContentLength"], source)
        return bytes(reply["Body"].read())
    except (BotoCoreError, ClientError) as error:
        raise UsageError(
            f"Cannot read {source}: {str(error).rstrip('.')}. Check the address, and that your "
            "AWS credentials allow s3:GetObject on it."
        ) from None


def _gunzipped(data: bytes, name: str) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        # Measured first, so that one past the limit is refused without filling the memory.
        for _ in _chunks(gzip.GzipFile(fileobj=io.BytesIO(data)), name):
            pass
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{name} is a damaged gzip file ({error}). Copy it again.") from None


def _chunks(file: io.BufferedIOBase, name: str) -> Iterator[bytes]:
    """Read a file up to the size limit, as a pipe or gzip does not tell its size beforehand."""
    size = 0
    while chunk := file.read(2**24):
        check_size(size := size + len(chunk), name)
        yield chunk


def check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"{name} holds more than {MAX_BYTES / 2**30:g} GiB, the most that one file may. "
            "Train on a sample of it, or move large cells to files that the agent opens."
        )
