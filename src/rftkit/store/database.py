"""The SQLite file of a run: its tables, its version, and how it is opened."""

import os
import sqlite3
import threading
from pathlib import Path
from typing import Any

from rftkit.errors import RunError, UsageError

FILE_NAME = "store.db"
FORMAT_VERSION = 1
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
    receipts TEXT NOT NULL DEFAULT '{{}}'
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


def connect_to_write(path: Path) -> sqlite3.Connection:
    """Open the file, creating its tables if it is new."""
    connection = _connect(path, "mode=rwc")
    try:
        is_new = _is_blank(connection)
        if not is_new:
            _check_format(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")
        if is_new:
            connection.executescript(_SCHEMA)
    except BaseException:
        connection.close()
        raise
    return connection


class Reader:
    """Queries that see the latest commit, from any thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._connection = self.connect()
        try:
            _check_format(self._connection, path)
        except BaseException:
            self._connection.close()
            raise

    def connect(self) -> sqlite3.Connection:
        # Reading makes side files, which a read-only folder forbids. Nor can it have a writer.
        frozen = not os.access(self.path.parent, os.W_OK) and not Path(f"{self.path}-wal").exists()
        return _connect(self.path, "immutable=1" if frozen else "mode=ro")

    def rows(self, query: str, *values: object) -> list[Any]:
        # Fetching everything ends the read, so that it cannot pin an old state of the file.
        with self._lock:
            try:
                return self._connection.execute(query, values).fetchall()
            except sqlite3.DatabaseError as error:
                raise RunError(f"Could not read {self.path}: {error}") from error

    def close(self) -> None:
        with self._lock:
            self._connection.close()


def _connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    return sqlite3.connect(uri, uri=True, timeout=30, isolation_level=None, check_same_thread=False)


def _is_blank(connection: sqlite3.Connection) -> bool:
    return connection.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchone() is None


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise UsageError(f"{path} is not the store of a run. Name a folder that rftkit wrote.")
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path.parent} was written by a newer rftkit (store format {version}; this one "
            f"reads up to {FORMAT_VERSION}). Run: pip install --upgrade rftkit"
        )
