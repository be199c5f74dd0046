"""A run's files in S3. Every call blocks.

Each file is stored under its SHA-256 and never changed. One manifest says which files make up the
run, so replacing the manifest moves the mirror from one whole state to the next. The store is a
chain of increments, each of which names the one before, so the manifest does not grow.
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, StringConstraints, ValidationError

from rftkit import s3
from rftkit.backends.integrity import digest_of
from rftkit.errors import RunError, UsageError

_FORMAT_VERSION = 2
_MANIFEST = "rftkit-mirror.json"
_FILES, _CHAINS = "rftkit-files/", "rftkit-store/"
_DIGEST = "[0-9a-f]{64}"
_PATH = r"^(store\.db|(tasks|warm_start|checkpoints/\d+)/[^./][^/]*)$"


class MirrorUnavailable(RunError):
    """A copy failed, and a later one may work."""


class _Versioned(BaseModel):
    format_version: int = _FORMAT_VERSION


class Manifest(_Versioned):
    """The list of what the mirror holds. `history` is a fingerprint of its `steps` steps.

    `head` is the newest increment in the folder `chain`. Format 1 has store.db in `files`.
    """

    writer: str = ""
    steps: int = 0
    history: str = ""
    chain: Annotated[str, StringConstraints(pattern="^[0-9a-f]*$")] = ""
    head: Annotated[str, StringConstraints(pattern=f"^({_DIGEST})?$")] = ""
    files: dict[
        Annotated[str, StringConstraints(pattern=_PATH)],
        Annotated[str, StringConstraints(pattern=f"^{_DIGEST}$")],
    ] = {}


class S3Mirror:
    """Reads and writes the objects under one `s3://` prefix."""

    def __init__(self, url: str) -> None:
        # Imported here, because a run without a mirror does not need the `aws` extra.
        from boto3.s3.transfer import S3Transfer

        self.url = url.rstrip("/")
        self._bucket, self._prefix = s3.bucket_and_key(f"{self.url}/")
        self._writer = secrets.token_hex(8)
        self._etag: str | None = None
        with self._translating_errors():
            self._s3 = s3.open_client(connect_timeout=10, retries={"mode": "standard"})
        # One for each file, since it keeps threads until it is closed.
        self._transfer = partial(S3Transfer, self._s3)

    def read(self) -> Manifest:
        """The manifest, which the next write replaces only if nobody else has meanwhile."""
        with self._translating_errors():
            try:
                reply = self._s3.get_object(Bucket=self._bucket, Key=self._prefix + _MANIFEST)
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
        manifest = manifest.model_copy(update={"writer": self._writer})
        unchanged = {"IfMatch": self._etag} if self._etag else {"IfNoneMatch": "*"}
        body = manifest.model_dump_json(indent=1).encode()
        with self._translating_errors():
            try:
                self._s3.put_object(
                    Bucket=self._bucket, Key=self._prefix + _MANIFEST, Body=body, **unchanged
                )
            except self._s3.exceptions.ClientError as error:
                if error.response["Error"].get("Code") != "PreconditionFailed":
                    raise
                # botocore sends a request again if its reply is lost, and meets its own write.
                if self.read() != manifest:
                    raise self._taken_over() from None

    def current(self) -> Manifest:
        """The manifest, if this trainer is still its writer."""
        if (found := self.read()).writer not in (self._writer, ""):
            raise self._taken_over()
        return found

    def upload(self, files: Mapping[str, Path], increment: Path, state: Manifest) -> None:
        """Make `files` and the chain that ends in `increment` the mirror's content.

        Call `current` first. Only the files that it lacks are sent, and those of `state` stay.
        """
        with self._translating_errors():
            digests = {name: digest_of(path) for name, path in files.items()}
            wanted = {_FILES + digest: files[name] for name, digest in digests.items()}
            # Listed before the manifest is written, so nothing of a later writer's is deleted.
            stored = self._stored(_FILES) | self._other_chains(state.chain)
            for key, path in (wanted | {f"{_CHAINS}{state.chain}/{state.head}": increment}).items():
                if key not in stored:
                    with self._transfer() as transfer:
                        transfer.upload_file(str(path), self._bucket, self._prefix + key)
            self.write(state.model_copy(update={"files": state.files | digests}))
            for key in stored - wanted.keys() - {_FILES + each for each in state.files.values()}:
                self._s3.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def increments(self, chain: str) -> set[str]:
        with self._translating_errors():
            return {key.rpartition("/")[2] for key in self._stored(f"{_CHAINS}{chain}/")}

    def download(self, digest: str, path: Path, chain: str = "") -> None:
        """Fetch a file, or an increment of `chain`, and check its digest."""
        key = f"{_CHAINS}{chain}/{digest}" if chain else _FILES + digest
        with self._translating_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with self._transfer() as transfer:
                    transfer.download_file(self._bucket, self._prefix + key, str(path))
            except self._s3.exceptions.ClientError as error:
                if error.response["Error"].get("Code") != "404":
                    raise
                raise UsageError(
                    f"The mirror {self.url} has lost {key}. Put it back, or run the same command "
                    "on the machine that has the run, which sends it again."
                ) from None
            if digest_of(path) != digest:
                name = "the store" if chain else path.name
                raise UsageError(f"The copy of {name} in the mirror {self.url} is damaged.")

    def _stored(self, folder: str) -> set[str]:
        keys = (entry["Key"].removeprefix(self._prefix) for entry in self._list(folder, "Contents"))
        return {key for key in keys if re.fullmatch(_DIGEST, key.removeprefix(folder))}

    def _other_chains(self, chain: str) -> set[str]:
        found = self._list(_CHAINS, "CommonPrefixes")
        folders = {entry["Prefix"].removeprefix(self._prefix) for entry in found}
        return {key for folder in folders - {f"{_CHAINS}{chain}/"} for key in self._stored(folder)}

    def _list(self, folder: str, field: str) -> Iterator[dict[str, str]]:
        paginator = self._s3.get_paginator("list_objects_v2")
        for page in paginator.paginate(
            Bucket=self._bucket, Prefix=self._prefix + folder, Delimiter="/"
        ):
            yield from page.get(field, ())

    def _taken_over(self) -> RunError:
        return RunError(
            f"Another trainer has taken over the mirror {self.url}, so this one has stopped. "
            "To run both, give each a run.mirror of its own."
        )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise MirrorUnavailable(
                f"Cannot use the mirror {self.url}: {str(error).rstrip('.')}. Check run.mirror, "
                "and that your AWS credentials allow s3:ListBucket, s3:GetObject, s3:PutObject, "
                "s3:DeleteObject and s3:AbortMultipartUpload there."
            ) from None
        except OSError as error:
            raise MirrorUnavailable(
                f"Cannot copy to or from the mirror {self.url}: {error}"
            ) from None
