"""The SQLite file of a run: its tables, its version, and how it is opened."""

import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rftkit.errors import RunError, UsageError

T = TypeVar("T")

FILE_NAME = "store.db"
FORMAT_VERSION = 4
_APPLICATION_ID = int.from_bytes(b"rftk", "big")

_SCHEMA = f"""
BEGIN;
CREATE TABLE run (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE tasks (id TEXT PRIMARY KEY, "row" TEXT NOT NULL);
CREATE TABLE steps (step INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE evals (step INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE rollouts (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    task_id TEXT, split TEXT, step INTEGER, "group" INTEGER, "index" INTEGER,
    policy_step INTEGER NOT NULL,
    status TEXT NOT NULL,
    rewards TEXT,
    cause TEXT, error TEXT,
    trained INTEGER NOT NULL DEFAULT 0,
    started_at REAL NOT NULL, ended_at REAL,
    score REAL, score_details TEXT,
    secret_digest BLOB,
    receipts TEXT NOT NULL DEFAULT '{{}}',
    metrics TEXT,
    answered_by TEXT,
    waited REAL,
    final_reward REAL, advantage TEXT
);
CREATE INDEX rollouts_by_step ON rollouts (step);
CREATE INDEX rollouts_by_group ON rollouts ("group");
CREATE TABLE turns (
    seq INTEGER PRIMARY KEY,
    rollout_id TEXT NOT NULL,
    number INTEGER NOT NULL,
    received INTEGER NOT NULL DEFAULT 1,
    request_digest BLOB NOT NULL,
    base INTEGER,
    body BLOB NOT NULL,
    UNIQUE (rollout_id, number)
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
# What leads from each format to the next. Each also has causes or fields of records that a reader
# of the one before would fail on.
_UPGRADES = {
    1: "ALTER TABLE rollouts ADD COLUMN metrics TEXT;",
    2: "ALTER TABLE rollouts ADD COLUMN answered_by TEXT; "
    "ALTER TABLE rollouts ADD COLUMN waited REAL;",
    3: "ALTER TABLE rollouts ADD COLUMN final_reward REAL; "
    "ALTER TABLE rollouts ADD COLUMN advantage TEXT;",
}


def connect_to_write(path: Path) -> sqlite3.Connection:
    """Open the file, creating its tables if it is new and upgrading them if it is old."""
    connection = _connect(path, "mode=rwc")
    try:
        is_new = _is_blank(connection)
        if not is_new:
            _check_format(connection, path)
            # Writing to a damaged file would spread the damage.
            if (found := connection.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(found.splitlines()[-1])
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        if is_new:
            connection.executescript(_SCHEMA)
        for version in range(_format_of(connection), FORMAT_VERSION):
            connection.executescript(
                f"BEGIN; {_UPGRADES[version]} PRAGMA user_version = {version + 1}; COMMIT;"
            )
    except BaseException:
        connection.close()
        raise
    return connection


class Reader:
    """Queries that see the latest commit, from any thread.

    SQLite's ordinary reader makes two side files and leaves them behind, so a file at rest is read
    as immutable instead. That takes no locks: a result counts only if the file is still at rest,
    and unchanged, afterwards.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.resolve()  # The log lies beside a link's target.
        self._lock = threading.Lock()
        self._open()
        try:
            self._read(lambda connection: _check_format(connection, path))
        except BaseException:
            self.close()
            raise

    def rows(self, query: str, *values: object) -> list[Any]:
        try:
            # Fetching everything ends the read, so that it cannot pin an old state of the file.
            return self._read(lambda connection: connection.execute(query, values).fetchall())
        except sqlite3.DatabaseError as error:
            problem = damage_of(self.path, error) or f"Could not read {self.path}: {error}"
            raise RunError(problem) from error

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _open(self) -> None:
        stamp = _stamp_at_rest(self._file)
        self._connection = _connect(self._file, "immutable=1" if stamp else "mode=ro")
        self._stamp = stamp

    def _read(self, read: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock:
            while True:
                try:
                    result = read(self._connection)
                    if self._stamp is None or self._stamp == _stamp_at_rest(self._file):
                        return result
                except sqlite3.DatabaseError as error:
                    # A writer that came or went meanwhile can make a sound file look damaged.
                    misused = isinstance(error, sqlite3.ProgrammingError)
                    if misused or self._stamp == _stamp_at_rest(self._file):
                        raise
                outdated = self._connection
                self._open()
                outdated.close()


def damage_of(path: Path, error: Exception) -> str | None:
    """What to tell the user, if the error means that the file's content is broken."""
    # Each subclass stands for a cause outside the file.
    if type(error) is not sqlite3.DatabaseError:
        return None
    latest = path.with_name("latest")
    weights = (
        " To go on from its weights, start a new run with --run-dir and "
        f"--set train.init_adapter={latest}"
    )
    return (
        f"{path} is damaged: {error}. Nothing has been deleted. Put back a whole copy, or with "
        "run.mirror go on from the mirror in an empty --run-dir." + weights * latest.is_dir()
    )


def _stamp_at_rest(file: Path) -> tuple[int, int, int] | None:
    """What tells this state of the file from a later one, or None if the log holds records."""
    # The log comes first, because a writer changes the file only while the log holds something.
    with suppress(OSError):
        if Path(f"{file}-wal").stat().st_size:
            return None
    try:
        found = file.stat()
    except OSError:
        return None  # SQLite will say what is wrong.
    return found.st_ino, found.st_size, found.st_mtime_ns


def _connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    return sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None, check_same_thread=False)


def _is_blank(connection: sqlite3.Connection) -> bool:
    return connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchone() is None


def _format_of(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise UsageError(f"{path} is not the store of a run. Name a folder that rftkit wrote.")
    if (version := _format_of(connection)) > FORMAT_VERSION:
        raise UsageError(
            f"{path.parent} was written by a newer rftkit (store format {version}; this one "
            f"reads up to {FORMAT_VERSION}). Run: pip install --upgrade rftkit"
        )
