"""A store as a chain of increments, each a SQLite file of the rows that are new or changed."""

import hashlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import msgspec

from rftkit.errors import UsageError
from rftkit.records import Eval
from rftkit.store.database import FORMAT_VERSION, connect_to_write
from rftkit.store.stored_records import eval_from

_TABLES = ("run", "tasks", "steps", "evals", "rollouts", "turns")


class Copied(msgspec.Struct):
    """What a chain holds: the turns up to `last_turn`, and the rows that may yet change.

    Those are known by a digest, which leads to their table and rowid.
    """

    digests: dict[bytes, tuple[str, int]] = {}
    rollouts: int = 0
    last_turn: int = 0
    name_of_last_turn: str = ""


class Increment(NamedTuple):
    """A written increment, with the whole store's `steps` and `evals`. A whole one starts anew."""

    copied: Copied
    is_whole: bool
    steps: int
    evals: list[Eval]


def write_increment(store: Path, target: Path, before: Copied, previous: str) -> Increment:
    """Writes what the store has, as of one commit, beyond the chain that ends in `previous`."""
    with closing(_attached(store, target.as_uri())) as db:
        now = _copied(db)
        # Rows are never deleted, so a store that lacks some has been put back from an older copy.
        went_back = _name_of_turn(db, before.last_turn) != before.name_of_last_turn
        if went_back or now.rollouts < before.rollouts or not previous:
            before, previous = Copied(), ""
        changed = defaultdict(list)
        for digest in now.digests.keys() - before.digests.keys():
            table, rowid = now.digests[digest]
            changed[table].append(rowid)
        changed["turns"] += range(before.last_turn + 1, now.last_turn + 1)
        for table in _TABLES:
            db.execute(
                f"CREATE TABLE {table} AS SELECT * FROM store.{table} "
                "WHERE rowid IN (SELECT value FROM json_each(?))",
                [json.dumps(changed[table])],
            )
        db.execute("CREATE TABLE chain AS SELECT ? AS previous", [previous])
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        (steps,) = db.execute("SELECT count(*) FROM store.steps").fetchone()
        records = db.execute("SELECT record FROM store.evals ORDER BY step").fetchall()
        db.execute("COMMIT")
    return Increment(now, not previous, steps, [eval_from(each) for (each,) in records])


def copied_from(store: Path) -> Copied:
    """What a chain holds that has all of this store."""
    with closing(_attached(store, "file::memory:")) as db:
        return _copied(db)


def previous_of(increment: Path) -> str:
    """The name of the one before it, which is empty at the start of the chain."""
    with closing(sqlite3.connect(increment)) as db:
        if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
            raise UsageError("The mirror's store was written by a newer rftkit. Upgrade rftkit.")
        return str(db.execute("SELECT previous FROM chain").fetchone()[0])


def rebuild(store: Path, increments: Iterable[Path]) -> None:
    """Make a new store from a chain, oldest first."""
    with closing(connect_to_write(store)) as db:
        db.execute("PRAGMA synchronous = OFF")
        for increment in increments:
            db.execute("ATTACH ? AS increment", [str(increment)])
            for table in _TABLES:
                columns = _columns(db, table)
                db.execute(
                    f"REPLACE INTO main.{table} ({columns}) SELECT {columns} FROM increment.{table}"
                )
            db.execute("DETACH increment")
        db.execute("PRAGMA synchronous = FULL")  # for the checkpoint that closing makes


def _attached(store: Path, main: str) -> sqlite3.Connection:
    """In a transaction, so that all of its reads of the store see one commit."""
    db = sqlite3.connect(main, uri=True, timeout=30, isolation_level=None)
    db.execute("PRAGMA synchronous = OFF")
    db.execute("ATTACH ? AS store", [f"{store.as_uri()}?mode=ro"])
    db.execute("BEGIN")
    return db


def _copied(db: sqlite3.Connection) -> Copied:
    digests = {}
    for table in _TABLES:
        # A turn is written once. After that it can only be marked as never received.
        columns = (
            "0 FROM store.turns WHERE NOT received" if table == "turns" else f"* FROM store.{table}"
        )
        for rowid, *row in db.execute(f"SELECT rowid, {columns}"):
            text = repr((table, rowid if table == "turns" else row)).encode()
            digests[hashlib.blake2b(text, digest_size=12).digest()] = table, rowid
    rollouts, last_turn = (
        db.execute(f"SELECT coalesce(max(seq), 0) FROM store.{table}").fetchone()[0]
        for table in ("rollouts", "turns")
    )
    return Copied(digests, rollouts, last_turn, _name_of_turn(db, last_turn))


def _name_of_turn(db: sqlite3.Connection, seq: int) -> str:
    query = "SELECT rollout_id || '/' || number FROM store.turns WHERE seq = ?"
    return str(next(db.execute(query, [seq]), [""])[0])


def _columns(db: sqlite3.Connection, table: str) -> str:
    names = (row[1] for row in db.execute(f"PRAGMA increment.table_info({table})"))
    return ", ".join('"' + name.replace('"', '""') + '"' for name in names)
