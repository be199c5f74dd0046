"""The store of one run: one writer, and any number of readers beside it."""

import asyncio
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn, Unpack, cast

from rftkit.errors import UsageError
from rftkit.files import private_folder
from rftkit.records import Credit, Eval, Json, RolloutRecord, Split, Step, Task, Trajectory
from rftkit.store.database import FILE_NAME, Reader, connect_to_write, damage_of
from rftkit.store.ownership import sole_writer
from rftkit.store.privacy import protect
from rftkit.store.queries import Queries
from rftkit.store.rollouts import Recorder, rollout_from
from rftkit.store.run_record import RunRecord
from rftkit.store.stored_records import eval_from, step_from
from rftkit.store.turns import read_turns
from rftkit.store.writer import Writer

_PAGE = 500
_Statement = tuple[str, Sequence[tuple[object, ...]]]


class Store:
    """A run's records, from `Store.open` or `Store.read`. A write is on disk when it returns."""

    def __init__(
        self, run_dir: Path, reader: Reader, writer: Writer | None, resources: ExitStack
    ) -> None:
        self.run_dir = run_dir
        self._reader = reader
        self._writer = writer
        self._resources = resources

    @classmethod
    def open(cls, run_dir: str | os.PathLike[str]) -> "Store":
        """Become the one writer of a run, which is created if it is new."""
        folder = Path(run_dir).absolute()  # an agent may change the working folder
        path = folder / FILE_NAME
        with _explained(path), ExitStack() as resources:
            private_folder(folder)
            resources.enter_context(sole_writer(folder))
            with suppress(FileExistsError):
                path.touch(0o600, exist_ok=False)  # SQLite gives its log the same mode.
            writer = resources.enter_context(closing(Writer(connect_to_write(path), path)))
            reader = resources.enter_context(closing(Reader(path)))
            protect(folder)
            return cls(folder, reader, writer, resources.pop_all())

    @classmethod
    def read(cls, run_dir: str | os.PathLike[str]) -> "Store":
        """Read a run, even as it is written or resumed. A finished one's folder is unchanged."""
        folder = Path(run_dir)
        path = folder / FILE_NAME
        with _explained(path), ExitStack() as resources:
            if not path.is_file():
                reason = f"it has no {FILE_NAME}" if folder.is_dir() else "there is no such folder"
                raise UsageError(
                    f"{folder} is not a run: {reason}. "
                    "Name a folder that `rftkit train` or `rftkit serve` wrote."
                )
            reader = resources.enter_context(closing(Reader(path)))
            return cls(folder, reader, None, resources.pop_all())

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def check_folder(self) -> None:
        """Raises `FolderLost` if the folder's path no longer leads to this store."""
        self._require_writer().check_folder()

    async def watch(self) -> NoReturn:
        """Wait until a write fails for good, whoever made it, and raise its error."""
        raise await asyncio.shield(asyncio.wrap_future(self._require_writer().first_failure))

    def recorder(self) -> Recorder:
        """The means to record rollouts and turns, for the runtime."""
        return Recorder(self._require_writer(), self._reader)

    def queries(self) -> Queries:
        """The means to filter and search rollouts, for the dashboard."""
        return Queries(self._reader)

    async def set_run(self, **fields: Unpack[RunRecord]) -> None:
        """Merge JSON values into the run's record."""
        rows = [(key, json.dumps(value)) for key, value in fields.items()]
        await self._write(("REPLACE INTO run VALUES (?, ?)", rows))

    async def add_tasks(self, tasks: Iterable[Task]) -> None:
        rows = [(task.id, json.dumps(task.row)) for task in tasks]
        await self._write(("INSERT OR IGNORE INTO tasks VALUES (?, ?)", rows))

    async def add_step(self, step: Step, credits: Mapping[str, Credit]) -> None:
        """Record a step together with what it gave each rollout that it consumed, by id."""
        rows = [(each.reward, json.dumps(each.advantage), id_) for id_, each in credits.items()]
        await self._write(
            ("REPLACE INTO steps VALUES (?, ?)", [(step.step, json.dumps(asdict(step)))]),
            ("UPDATE rollouts SET trained = 1, final_reward = ?, advantage = ? WHERE id = ?", rows),
        )

    async def add_eval(self, evaluation: Eval) -> None:
        row = (evaluation.step, json.dumps(asdict(evaluation)))
        await self._write(("REPLACE INTO evals VALUES (?, ?)", [row]))

    async def add_score(self, rollout_id: str, score: float | None, details: Json) -> None:
        """Keep a judge's verdict beside the agent's own rewards. A comparison's has no score."""
        self.rollout(rollout_id)
        row = (score, json.dumps(details), rollout_id)
        await self._write(("UPDATE rollouts SET score = ?, score_details = ? WHERE id = ?", [row]))

    def run(self) -> RunRecord:
        rows = self._reader.rows("SELECT key, value FROM run ORDER BY key")
        return cast(RunRecord, {key: json.loads(value) for key, value in rows})

    def steps(self) -> list[Step]:
        return list(map(step_from, self._records("steps")))

    def evals(self) -> list[Eval]:
        return list(map(eval_from, self._records("evals")))

    def task(self, task_id: str) -> Task:
        """Raises `KeyError` for a task that was never added."""
        for (row,) in self._reader.rows('SELECT "row" FROM tasks WHERE id = ?', task_id):
            return Task(task_id, json.loads(row))
        raise KeyError(task_id)

    def rollout(self, rollout_id: str) -> RolloutRecord:
        """Raises `KeyError` for an unknown id."""
        for row in self._reader.rows("SELECT * FROM rollouts WHERE id = ?", rollout_id):
            return rollout_from(row)
        raise KeyError(rollout_id)

    def rollouts(
        self, *, split: Split | None = None, step: int | None = None, group: int | None = None
    ) -> Iterator[RolloutRecord]:
        """The rollouts that match, oldest first, read a page at a time."""
        filters = {"split": split, "step": step, "group": group}
        wanted = {column: value for column, value in filters.items() if value is not None}
        where = "".join(f'"{column}" = ? AND ' for column in wanted)
        query = f"SELECT * FROM rollouts WHERE {where} seq > ? ORDER BY seq LIMIT ?"
        after = 0
        while rows := self._reader.rows(query, *wanted.values(), after, _PAGE):
            yield from map(rollout_from, rows)
            after = rows[-1][0]

    def trajectory(self, rollout_id: str) -> Trajectory:
        """A rollout with the turns that its agent received."""
        return Trajectory(self.rollout(rollout_id), read_turns(self._reader, rollout_id))

    def _records(self, table: str) -> list[str]:
        rows = self._reader.rows(f"SELECT record FROM {table} ORDER BY step")
        return [record for (record,) in rows]

    async def _write(self, *statements: _Statement) -> None:
        def write(db: sqlite3.Connection) -> None:
            for statement, rows in statements:
                db.executemany(statement, rows)

        await self._require_writer().submit(write)

    def _require_writer(self) -> Writer:
        if self._writer is None:
            raise RuntimeError("This store was opened for reading. Use Store.open to write.")
        return self._writer


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise UsageError(
            damage_of(path, error)
            or f"Could not open {path}: {error}. Check that {path.parent} is a run's folder, that "
            "you may write to it, and that its disk has free space."
        ) from error
