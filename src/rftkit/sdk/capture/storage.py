"""The files of captured calls and their feedback, in a folder or on S3.

Each is written whole under a name that follows from its id, so processes need no lock. A call's
feedback lies beside it, and goes along when a day's folder is copied.
"""

import os
import re
import secrets
import time
from pathlib import Path
from typing import Protocol

from rftkit import s3
from rftkit.errors import UsageError
from rftkit.files import flush

CALL, FEEDBACK = ".json", ".feedback"

_DAY = "[0-9]{8}"
_ID = re.compile(_DAY + "-[0-9a-f]{24}")


def new_id() -> str:
    return f"{time.strftime('%Y%m%d', time.gmtime())}-{secrets.token_hex(12)}"


def is_id(text: object) -> bool:
    return isinstance(text, str) and bool(_ID.fullmatch(text))


def day_of(id_: str) -> str:
    """The name of the folder that holds this call."""
    return id_.partition("-")[0]


def is_day(name: str) -> bool:
    return bool(re.fullmatch(_DAY, name))


def name_of(root: str, id_: str, suffix: str) -> str:
    """The path or address of a call's file, or of its feedback's."""
    if not is_id(id_):
        raise UsageError(
            f"{id_!r:.80} is not the id of a captured call. Take it from rftkit.capture_id() "
            "inside the handler."
        )
    return f"{root.rstrip('/')}/{day_of(id_)}/{id_}{suffix}"


class Storage(Protocol):
    """Files by their full names. Any failure is an `OSError`."""

    threads: int
    """How many reads or writes are worth making at once."""

    def put(self, name: str, data: bytes, durable: bool = False) -> None: ...

    def get(self, name: str) -> bytes | None: ...

    def delete(self, name: str) -> None: ...


def storage_for(root: str) -> Storage:
    if root.startswith(s3.SCHEME):
        return _S3()
    if "://" in root:
        raise UsageError(f"Calls are captured in a folder or under s3://, and not at {root}.")
    return _Disk()


def threads_for(root: str) -> int:
    """Its storage's `threads`, without the time that opening it takes."""
    return _S3.threads if root.startswith(s3.SCHEME) else _Disk.threads


class _Disk:
    threads = 1

    def put(self, name: str, data: bytes, durable: bool = False) -> None:
        path = Path(name)
        _make_folder(path.parent)
        scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
        try:
            with open(scratch, "xb", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            scratch.replace(path)
        except BaseException:
            scratch.unlink(missing_ok=True)
            raise
        # The day's folder and the root may be as new as the file. Windows cannot open a folder.
        for folder in path.parents[:3] if durable and os.name == "posix" else ():
            if os.access(folder, os.R_OK):
                flush(folder)

    def get(self, name: str) -> bytes | None:
        try:
            return Path(name).read_bytes()
        except FileNotFoundError:
            return None

    def delete(self, name: str) -> None:
        """Also deletes what a process had written of it when it was killed."""
        path = Path(name)
        for each in (path, *path.parent.glob(f".{path.name}.*")):
            each.unlink(missing_ok=True)


def _make_folder(path: Path) -> None:
    """`mkdir(parents=True)` would give the mode to the last folder alone."""
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)


class _S3:
    threads = 32

    def __init__(self) -> None:
        self._client = s3.open_client(max_pool_connections=self.threads)

    def put(self, name: str, data: bytes, durable: bool = False) -> None:
        self._call("put_object", name, Body=data)

    def get(self, name: str) -> bytes | None:
        return self._call("get_object", name)

    def delete(self, name: str) -> None:
        self._call("delete_object", name)

    def _call(self, operation: str, name: str, **fields: object) -> bytes | None:
        bucket, key = s3.bucket_and_key(name)
        with s3.translating_errors():
            try:
                reply = getattr(self._client, operation)(Bucket=bucket, Key=key, **fields)
            except self._client.exceptions.NoSuchKey:
                return None
            return bytes(reply["Body"].read()) if "Body" in reply else None
