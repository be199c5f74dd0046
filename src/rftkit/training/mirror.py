"""Keeps a copy of the run in S3, from which another machine can go on."""

import asyncio
import hashlib
import json
import shutil
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from rftkit.backends import Checkpoints, remote
from rftkit.errors import RunError, UsageError
from rftkit.store import Step, Store
from rftkit.store.database import FILE_NAME
from rftkit.store.standing import best_of
from rftkit.training.bucket import Bucket, Unavailable


class Mirror:
    """Copies in the background. Steps that end during one copy share the next."""

    def __init__(self, bucket: Bucket, store: Store, warn: Callable[[str], None]) -> None:
        self._bucket, self._store, self._warn = bucket, store, warn
        self._checkpoints = Checkpoints(store.run_dir)
        self._work: asyncio.Task[None] | None = None
        self._behind = False
        self._reading: set[int] | None = set()
        self.problem: Unavailable | None = None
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
            except Unavailable as problem:
                self.problem = problem
                self._warn(f"The mirror is behind. {problem}")
            finally:
                self._reading = set()

    async def _copy(self) -> None:
        run_dir, self._reading = self._store.run_dir, None
        if (record := run_dir / remote.FILE_NAME).is_file():
            await self._store.set_run(remote=record.read_text())  # it travels in the store
        with _scratch(run_dir) as scratch:
            await self._store.backup(scratch / FILE_NAME)
            # The run has moved on meanwhile, so only the copy knows which checkpoints go with it.
            with Store.read(scratch) as copy:
                steps, best = copy.steps(), best_of(copy.evals())
            latest = steps[-1].policy_step if steps else 0
            self._reading = {latest, best.policy_step if best else latest}
            files = {FILE_NAME: scratch / FILE_NAME}
            for folder in (run_dir / "tasks", *map(self._checkpoints.path, self._reading)):
                files |= {
                    path.relative_to(run_dir).as_posix(): path
                    for path in folder.glob("[!.]*")
                    if path.is_file()
                }
            await asyncio.to_thread(self._bucket.upload, files, len(steps), _history(steps))


async def restore(url: str, run_dir: Path) -> bool:
    """Fill a folder that holds no run from the mirror, if that holds one."""
    if (run_dir / FILE_NAME).exists():
        return False
    with _before_training():
        return await asyncio.to_thread(_download, url, run_dir)


@asynccontextmanager
async def mirrored(url: str, store: Store, warn: Callable[[str], None]) -> AsyncIterator[Mirror]:
    """Claim the mirror, and bring it up to date however the block ends."""
    with _before_training():
        bucket = await asyncio.to_thread(_claim, url, store)
    mirror = Mirror(bucket, store, warn)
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
    bucket = Bucket(url)
    files = bucket.read().files
    if FILE_NAME not in files:
        return False
    with _scratch(run_dir) as scratch:
        for name, digest in files.items():
            bucket.download(digest, scratch / name)
        with Store.read(scratch) as copy:
            if record := copy.run().get("remote"):
                (run_dir / remote.FILE_NAME).write_text(record)
        # The store comes last: without it the folder holds no run, and is restored again.
        for name in sorted(files, key=lambda name: name == FILE_NAME):
            (run_dir / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(run_dir / name)
    return True


def _claim(url: str, store: Store) -> Bucket:
    bucket = Bucket(url)
    found = bucket.read()
    if found.steps and found.history != _history(store.steps()[: found.steps]):
        raise UsageError(
            f"The mirror {url} holds steps that {store.run_dir} does not. To go on from the "
            "mirror, name an empty folder with --run-dir. To go on from this folder, set "
            "run.mirror to another prefix."
        )
    bucket.write(found)
    return bucket


def _history(steps: Sequence[Step]) -> str:
    """Durations are as good as unique, so they tell a run from another and from its own fork."""
    return hashlib.sha256(json.dumps([step.seconds for step in steps]).encode()).hexdigest()


@contextmanager
def _scratch(run_dir: Path) -> Iterator[Path]:
    # One name, so that what a killed process left there does not pile up.
    folder = run_dir / ".mirror"
    shutil.rmtree(folder, ignore_errors=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _before_training() -> Iterator[None]:
    """A mirror that fails at the start is a mistake in the set-up."""
    try:
        yield
    except Unavailable as error:
        raise UsageError(str(error)) from None
