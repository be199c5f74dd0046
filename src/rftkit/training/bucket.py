"""A run's files in S3. Every call blocks.

Each file is stored under its SHA-256 and never changed. One manifest says which files make up the
run, so replacing the manifest moves the mirror from one whole state to the next.
"""

import hashlib
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, StringConstraints, ValidationError

from rftkit.errors import RunError, UsageError

_FORMAT_VERSION = 1
_MANIFEST = "rftkit-mirror.json"
_DIGEST = "[0-9a-f]{64}"
_PATH = r"^(store\.db|(tasks|checkpoints/\d+)/[^./][^/]*)$"


class Unavailable(RunError):
    """A copy failed, and a later one may work."""


class _Versioned(BaseModel):
    format_version: int = _FORMAT_VERSION


class Manifest(_Versioned):
    """`history` is a digest of the records of the first `steps` steps."""

    writer: str = ""
    steps: int = 0
    history: str = ""
    files: dict[
        Annotated[str, StringConstraints(pattern=_PATH)],
        Annotated[str, StringConstraints(pattern=f"^{_DIGEST}$")],
    ] = {}


class Bucket:
    def __init__(self, url: str) -> None:
        # Imported here, because a run without a mirror does not need the `aws` extra.
        import boto3
        from botocore.config import Config

        self.url = url.rstrip("/")
        self._name, _, self._prefix = f"{self.url}/".removeprefix("s3://").partition("/")
        self._writer = secrets.token_hex(8)
        self._etag: str | None = None
        config = Config(connect_timeout=10, retries={"mode": "standard"})
        with self._explained():
            # The default session is not safe to share with the agent's threads.
            self._s3 = boto3.Session().client("s3", config=config)

    def read(self) -> Manifest:
        """The manifest, which the next write replaces only if nobody else has meanwhile."""
        with self._explained():
            try:
                reply = self._s3.get_object(Bucket=self._name, Key=self._prefix + _MANIFEST)
            except self._s3.exceptions.NoSuchKey:
                self._etag = None
                return Manifest()
            self._etag, text = reply["ETag"], reply["Body"].read()
        try:
            if _Versioned.model_validate_json(text).format_version > _FORMAT_VERSION:
                raise UsageError(f"{self.url} was written by a newer rftkit. Upgrade rftkit.")
            return Manifest.model_validate_json(text)
        except ValidationError:
            raise UsageError(
                f"{self.url}/{_MANIFEST} is damaged. Set run.mirror to another prefix."
            ) from None

    def write(self, manifest: Manifest) -> None:
        """Replace the manifest, which makes this trainer the mirror's only writer."""
        body = manifest.model_copy(update={"writer": self._writer}).model_dump_json(indent=1)
        unchanged = {"IfMatch": self._etag} if self._etag else {"IfNoneMatch": "*"}
        with self._explained():
            self._s3.put_object(
                Bucket=self._name, Key=self._prefix + _MANIFEST, Body=body.encode(), **unchanged
            )

    def upload(self, files: Mapping[str, Path], steps: int, history: str) -> None:
        """Make `files` the mirror's content, sending only those that it lacks."""
        if self.read().writer not in (self._writer, ""):
            raise RunError(
                f"Another trainer has taken over the mirror {self.url}, so this one has stopped. "
                "To run both, give each a run.mirror of its own."
            )
        with self._explained():
            digests = {name: _digest(path) for name, path in files.items()}
            # Listed before the manifest is written, so nothing of a later writer's is deleted.
            stored = self._stored()
            for name, digest in digests.items():
                if digest not in stored:
                    self._s3.upload_file(str(files[name]), self._name, self._key(digest))
                    stored.add(digest)
            self.write(Manifest(steps=steps, history=history, files=digests))
            for digest in stored - set(digests.values()):
                self._s3.delete_object(Bucket=self._name, Key=self._key(digest))

    def download(self, digest: str, path: Path) -> None:
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._s3.download_file(self._name, self._key(digest), str(path))
            if _digest(path) != digest:
                raise UsageError(f"The copy of {path.name} in the mirror {self.url} is damaged.")

    def _stored(self) -> set[str]:
        folder = self._key("")
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=folder)
        names = (
            entry["Key"][len(folder) :] for page in pages for entry in page.get("Contents", ())
        )
        return {name for name in names if re.fullmatch(_DIGEST, name)}

    def _key(self, digest: str) -> str:
        return f"{self._prefix}rftkit-files/{digest}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise Unavailable(
                f"Cannot use the mirror {self.url}: {str(error).rstrip('.')}. Check run.mirror, "
                "and that your AWS credentials allow s3:ListBucket, s3:GetObject, s3:PutObject "
                "and s3:DeleteObject there."
            ) from None
        except OSError as error:
            raise Unavailable(f"Cannot copy to or from the mirror {self.url}: {error}") from None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
