"""The mirror's copy of the store: compressed increments, and a local record of those sent."""

import secrets
import sqlite3
from contextlib import suppress
from pathlib import Path

import msgspec
import zstandard

from rftkit.backends.integrity import digest_of
from rftkit.store import increments
from rftkit.store.database import FILE_NAME
from rftkit.store.increments import Copied, Increment
from rftkit.training.mirror.s3_mirror import Manifest, MirrorUnavailable, S3Mirror

_STATE_FILE = ".mirrored"


class ChainState(msgspec.Struct):
    """How far this folder's store is in the mirror. Without this file, all of it is sent again."""

    chain: str = ""
    links: list[str] = []
    copied: Copied = msgspec.field(default_factory=Copied)

    @property
    def head(self) -> str:
        return self.links[-1]

    @classmethod
    def read(cls, run_dir: Path) -> "ChainState":
        try:
            return msgspec.msgpack.decode((run_dir / _STATE_FILE).read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError):
            return cls()

    def save(self, run_dir: Path) -> None:
        # An older state is right too, since each increment names the one before it.
        with suppress(OSError):
            (run_dir / f"{_STATE_FILE}.new").write_bytes(msgspec.msgpack.encode(self))
            (run_dir / f"{_STATE_FILE}.new").replace(run_dir / _STATE_FILE)


def pack(run_dir: Path, scratch: Path, s3: S3Mirror, chain: str) -> tuple[ChainState, Increment]:
    """Write the rows that the mirror's `chain` lacks to `scratch`, named by their digest."""
    before, rows, packed = ChainState.read(run_dir), scratch / "rows", scratch / "packed"
    # A chain that has lost a link, as to a rule that expires old objects, is begun again.
    is_intact = chain and before.chain == chain and s3.increments(chain) >= set(before.links)
    previous = before.head if is_intact else ""
    try:
        scratch.mkdir(mode=0o700)
        increment = increments.write_increment(run_dir / FILE_NAME, rows, before.copied, previous)
        with rows.open("rb") as source, packed.open("wb") as target:
            zstandard.ZstdCompressor().copy_stream(source, target)
        packed.rename(scratch / (head := digest_of(packed)))
    except (OSError, sqlite3.Error) as error:
        raise MirrorUnavailable(
            f"Cannot copy the store's new rows to {scratch}: {error}."
        ) from None
    chain, links = (secrets.token_hex(8), []) if increment.is_whole else (chain, before.links)
    return ChainState(chain, [*links, head], increment.copied), increment


def download(s3: S3Mirror, manifest: Manifest, store: Path) -> ChainState:
    """Make the file `store` from the mirror's chain."""
    folder, found, digest = store.parent, [], manifest.head
    try:
        while digest:
            s3.download(digest, folder / "packed", manifest.chain)
            found.append(folder / digest)
            with (folder / "packed").open("rb") as source, found[-1].open("wb") as target:
                zstandard.ZstdDecompressor().copy_stream(source, target)
            digest = increments.previous_of(found[-1])
        increments.rebuild(store, reversed(found))
        copied = increments.copied_from(store)
    except (OSError, sqlite3.Error) as error:
        raise MirrorUnavailable(f"Cannot restore the store from {s3.url}: {error}.") from None
    return ChainState(manifest.chain, [path.name for path in reversed(found)], copied)
