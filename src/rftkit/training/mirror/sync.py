"""Keeps a copy of the run in S3, from which another machine can go on."""

import asyncio
import hashlib
import json
import shutil
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from rftkit.backends import Checkpoints, remote
from rftkit.backends.integrity import damage
from rftkit.errors import RunError, UsageError
from rftkit.files import make_private, private_folder
from rftkit.records import Step
from rftkit.store import Store
from rftkit.store.database import FILE_NAME
from rftkit.store.ownership import Ownership
from rftkit.store.run_status import best_kept, warm_started
from rftkit.training.mirror import store_chain
from rftkit.training.mirror.s3_mirror import Manifest, MirrorUnavailable, S3Mirror


class Mirror:
    """Copies the run to S3 in the background. Steps that end during one copy share the next."""

    def __init__(self, s3: S3Mirror, store: Store, warn: Callable[[str], None]) -> None:
        self._s3, self._store, self._warn = s3, store, warn
        self._checkpoints = Checkpoints(store.run_dir)
        self._work: asyncio.Task[None] | None = None
        self._behind = False
        self._reading: set[int] | None = set()
        self.problem: MirrorUnavailable | None = None
        """Why the last copy failed, if it did."""

    @property
    def leases(self) -> set[int]:
        """The checkpoints that a copy is reading: any, until it knows which it needs."""
        return set(self._checkpoints.steps()) if self._reading is None else self._reading

    def update(self) -> None:
        """Start a copy. Raises `RunError` if an earlier one found that the mirror is not ours."""
        self._behind = True
        if self._work and self._work.done():
            self._work.result()
            self._work = None
        self._work = self._work or asyncio.create_task(self._catch_up())

    async def idle(self) -> None:
        if self._work:
            await asyncio.shield(self._work)

    async def _catch_up(self) -> None:
        while self._behind:
            self._behind, self.problem = False, None
            try:
                await self._copy()
            except MirrorUnavailable as problem:
                self.problem = problem
                self._warn(f"The mirror is behind. {problem}")
            finally:
                self._reading = set()

    async def _copy(self) -> None:
        self._store.check_folder()
        run_dir, self._reading = self._store.run_dir, None
        if (record := run_dir / remote.FILE_NAME).is_file():
            await self._store.set_run(remote=record.read_text())  # it travels in the store
        found = await asyncio.to_thread(self._s3.current)
        with _scratch(run_dir) as scratch:
            sent, increment = await asyncio.to_thread(
                store_chain.pack, run_dir, scratch, self._s3, found.chain
            )
            # The run has moved on meanwhile, so only the copy knows which checkpoints go with it.
            steps = self._store.steps()[: increment.steps]
            latest = steps[-1].policy_step if steps else 0
            self._reading = {latest, best_kept(increment.evals, self._checkpoints.steps(), latest)}
            self._reading |= {warm.policy_step} if (warm := warm_started(steps)) else set()
            intact, kept = await asyncio.to_thread(self._check_damage, set(self._reading), found)
            files = {
                path.relative_to(run_dir).as_posix(): path
                for folder in (run_dir / "tasks", run_dir / "warm_start", *intact)
                for path in folder.glob("[!.]*")
                if path.is_file()
            }
            state = Manifest(
                steps=len(steps),
                history=_fingerprint(steps),
                chain=sent.chain,
                head=sent.head,
                files=kept,
            )
            self._store.check_folder()
            await asyncio.to_thread(self._s3.upload, files, scratch / sent.head, state)
            self._store.check_folder()
            sent.save(run_dir)

    def _check_damage(self, steps: set[int], found: Manifest) -> tuple[list[Path], dict[str, str]]:
        """The checkpoints to send, and the mirror's own files for those that are damaged here."""
        intact: list[Path] = []
        kept: dict[str, str] = {}
        has_any = any(name.startswith("checkpoints/") for name in found.files)
        for folder in map(self._checkpoints.path, steps):
            prefix = f"checkpoints/{folder.name}/"
            in_mirror = {
                name: each for name, each in found.files.items() if name.startswith(prefix)
            }
            if not (problem := damage(folder)):
                intact.append(folder)
            elif in_mirror:
                kept |= in_mirror
                self._warn(f"{problem} The mirror keeps its own copy.")
            elif has_any or folder.is_dir():  # or else the backend keeps its checkpoints elsewhere
                raise MirrorUnavailable(problem)
        return intact, kept


async def restore(url: str, run_dir: Path) -> bool:
    """Fill a folder that holds no run from the mirror, if that holds one."""
    if (run_dir / FILE_NAME).exists():
        return False
    with _as_usage_error():
        return await asyncio.to_thread(_download, url, run_dir)


@asynccontextmanager
async def mirrored(url: str, store: Store, warn: Callable[[str], None]) -> AsyncIterator[Mirror]:
    """Claim the mirror, and bring it up to date however the block ends."""
    with _as_usage_error():
        s3 = await asyncio.to_thread(_claim, url, store)
    mirror = Mirror(s3, store, warn)
    try:
        yield mirror
    finally:
        mirror.update()
        await mirror.idle()
    if mirror.problem:
        raise RunError(
            f"Training is complete in {store.run_dir}, but its mirror is behind. "
            f"{mirror.problem} Then run the same command."
        )


def _download(url: str, run_dir: Path) -> bool:
    s3 = S3Mirror(url)
    manifest = s3.read()
    files = {*manifest.files, *[FILE_NAME] * bool(manifest.head)}
    if FILE_NAME not in files:
        return False
    if (log := run_dir / f"{FILE_NAME}-wal").exists():
        raise UsageError(
            f"{log} is the log of a store that is gone, and would spoil the one from the mirror. "
            "Name an empty folder with --run-dir."
        )
    with _scratch(run_dir) as scratch:
        _make_room(run_dir, scratch)
        for name, digest in manifest.files.items():
            s3.download(digest, scratch / name)
        if manifest.head:
            store_chain.download(s3, manifest, scratch / FILE_NAME).save(run_dir)
        with Store.read(scratch) as copy:
            if record := copy.run().get("remote"):
                (run_dir / remote.FILE_NAME).write_text(record)
        # The store comes last: without it the folder holds no run, and is restored again.
        for name in sorted(files, key=lambda name: name == FILE_NAME):
            (run_dir / name).parent.mkdir(parents=True, exist_ok=True)
            make_private(scratch / name)
            (scratch / name).replace(run_dir / name)
    return True


def _make_room(run_dir: Path, scratch: Path) -> None:
    try:
        private_folder(run_dir)
        private_folder(scratch)
    except OSError as error:
        raise UsageError(f"Cannot restore the run into {run_dir}: {error.strerror}.") from None


def _claim(url: str, store: Store) -> S3Mirror:
    s3 = S3Mirror(url)
    found = s3.read()
    if found.steps and found.history != _fingerprint(store.steps()[: found.steps]):
        raise UsageError(
            f"The mirror {url} holds steps that {store.run_dir} does not. To go on from the "
            "mirror, name an empty folder with --run-dir. To go on from this folder, set "
            "run.mirror to another prefix."
        )
    s3.write(found)
    return s3


def _fingerprint(steps: Sequence[Step]) -> str:
    """A hash of the steps' durations, which tells a run from another and from its own fork."""
    return hashlib.sha256(json.dumps([step.seconds for step in steps]).encode()).hexdigest()


@contextmanager
def _scratch(run_dir: Path) -> Iterator[Path]:
    # One name, so that what a killed process left there does not pile up.
    folder = run_dir / ".mirror"
    shutil.rmtree(folder, ignore_errors=True)
    ownership = Ownership(run_dir)
    ownership.check()
    try:
        yield folder
    finally:
        if ownership.holds():
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _as_usage_error() -> Iterator[None]:
    """A mirror that fails at the start is a mistake in the set-up."""
    try:
        yield
    except MirrorUnavailable as error:
        raise UsageError(str(error)) from None
