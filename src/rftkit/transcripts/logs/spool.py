"""Holds a source's logged calls on disk until all are read, and then gives them by trace.

A trace's calls and scores may be anywhere in a source, so nothing less would join them all.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import zstandard

from rftkit.records import Json
from rftkit.tasks.splits import digest_of
from rftkit.transcripts.forms.items import Alias, Half, LoggedCall, LoggedScore
from rftkit.transcripts.logs.exchanges import Exchange, what_it_says

# A call `follows` the one that `leads` to its history, or that gave a response with that id.
# Calls that are joined share a `thread`.
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE calls (
        thread, trace, id, session, started, length, leads, follows, answers_tools,
        is_rated, is_continued, response_id, UNIQUE (trace, id, leads)
    );
    CREATE TABLE bodies (call INTEGER PRIMARY KEY, body);
    CREATE INDEX by_thread ON calls (thread, leads);
    CREATE INDEX by_lead ON calls (leads, is_rated, is_continued, started);
    CREATE INDEX by_response ON calls (response_id);
    CREATE TABLE scores (target, name, part, time, value, UNIQUE (target, name, part));
    CREATE TABLE aliases (id, trace);
    CREATE TABLE halves (id, is_request, place, body);
    CREATE INDEX by_id ON halves (id, is_request);
    CREATE TABLE spoiled (trace PRIMARY KEY, reason);
    CREATE TABLE tools (trace, definitions, UNIQUE (trace, definitions));
"""
_BODIES = "SELECT body FROM calls CROSS JOIN bodies ON call = calls.rowid"


@dataclass(frozen=True, slots=True)
class Spooled:
    """A call, with the `place` of its row and the `name` that its trace would have."""

    exchange: Exchange
    place: str
    name: str
    id: str
    parent: str
    started: float | None
    ended: float | None
    reward: float | None


@dataclass(frozen=True, slots=True)
class Trace:
    """`calls` are in order. `spoiled` is why nothing may be learned from them, if so.

    `tools` are those of its agent, if it has just one that logged them.
    """

    calls: list[Spooled]
    scores: list[float]
    spoiled: str
    tools: list[Json]


class Spool:
    """`scores` counts those of each name."""

    def __init__(self) -> None:
        self.scores: Counter[str] = Counter()
        # With no name it is a private file, which is gone even if the process is killed.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_TABLES)
        self._packer = zstandard.ZstdCompressor(level=1)
        self._unpacker = zstandard.ZstdDecompressor()

    def close(self) -> None:
        self._db.close()

    def add_call(
        self, call: LoggedCall, exchange: Exchange, reward: float | None, place: str
    ) -> None:
        """A call that was exported twice is kept once."""
        history = exchange.history
        leads = digest_of(what_it_says([*history, *exchange.replies]))
        replied = [at for at, message in enumerate(history) if message["role"] == "assistant"]
        answers_tools = bool(history) and history[-1]["role"] == "tool"
        follows = exchange.previous
        if replied and not follows:
            follows = digest_of(what_it_says(history[: replied[-1] + 1]))
        # Rows with no trace are each one, even if two say the same.
        trace = call.trace or f"{call.id or place} {leads} {reward}"
        name = call.trace or call.id or leads
        spooled = Spooled(
            exchange, place, name, call.id, call.parent, call.started, call.ended, reward
        )
        body = self._packer.compress(msgspec.json.encode(spooled))
        added = self._db.execute(
            "INSERT OR IGNORE INTO calls VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?)",
            (
                trace,
                trace,
                call.id or place,
                call.session,
                call.started or 0,
                len(history),
                leads,
                follows if answers_tools or call.is_loose else "",
                answers_tools,
                reward is not None,
                exchange.id,
            ),
        )
        if added.rowcount:
            self._db.execute("INSERT INTO bodies VALUES (?, ?)", (added.lastrowid, body))

    def add_score(self, score: LoggedScore, value: float) -> None:
        """Of two scores with one name for the same thing, the later counts."""
        self.scores[score.name] += 1
        self._db.execute(
            "INSERT INTO scores VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
            "SET time = excluded.time, value = excluded.value WHERE excluded.time >= time",
            (score.target, score.name, score.part, score.time or 0, value),
        )

    def add_alias(self, alias: Alias) -> None:
        if alias.id and alias.id != alias.trace:
            self._db.execute("INSERT INTO aliases VALUES (?, ?)", (alias.id, alias.trace))

    def add_half(self, half: Half, place: str) -> None:
        body = self._packer.compress(msgspec.json.encode(half))
        self._db.execute(
            "INSERT INTO halves VALUES (?, ?, ?, ?)", (half.id, half.is_request, place, body)
        )

    def halves(self) -> Iterator[tuple[str, list[Half]]]:
        """The different halves that have each id, with the place of the first. Three at most."""
        ids = self._db.execute("SELECT id, place, min(rowid) FROM halves GROUP BY id ORDER BY 3")
        for id_, place, _ in ids:
            bodies = self._column("SELECT DISTINCT body FROM halves WHERE id = ? LIMIT 3", id_)
            texts = map(self._unpacker.decompress, bodies)
            yield place, [msgspec.json.decode(text, type=Half) for text in texts]

    def add_tools(self, trace: str, tools: list[Json]) -> None:
        self._db.execute(
            "INSERT OR IGNORE INTO tools VALUES (?, ?)", (trace, msgspec.json.encode(tools))
        )

    def spoil(self, trace: str, reason: str) -> None:
        self._db.execute("INSERT OR IGNORE INTO spoiled VALUES (?, ?)", (trace, reason))

    def call_that_gave(self, response_id: str) -> Spooled | None:
        found = self._db.execute(f"{_BODIES} WHERE response_id = ?", (response_id,))
        return next((self._unpacked(body) for (body,) in found), None)

    def traces(self, score: str) -> Iterator[Trace]:
        """In the order of their first rows, each with the values of this `score`."""
        self._db.execute(
            "INSERT OR IGNORE INTO scores SELECT trace, name, id || '/' || part, time, value "
            "FROM aliases CROSS JOIN scores WHERE target = id AND name = ?",
            (score,),
        )
        self._db.execute(
            "UPDATE calls SET is_rated = 1 WHERE EXISTS "
            "(SELECT 1 FROM scores WHERE name = ? AND target IN (trace, id, session))",
            (score,),
        )
        self._join_threads()
        threads = self._db.execute("SELECT thread FROM calls GROUP BY thread ORDER BY min(rowid)")
        for (thread,) in threads:
            bodies = self._column(
                f"{_BODIES} WHERE thread = ? ORDER BY started, length, call", thread
            )
            scores = self._column(
                "SELECT value FROM calls CROSS JOIN scores "
                "WHERE thread = ? AND name = ? AND target IN (trace, id, session)",
                thread,
                score,
            )
            reasons = self._column(
                "SELECT reason FROM calls CROSS JOIN spoiled USING (trace) WHERE thread = ?", thread
            )
            tools = self._column("SELECT definitions FROM tools WHERE trace = ?", thread)
            yield Trace(
                list(map(self._unpacked, bodies)),
                scores,
                reasons[0] if reasons else "",
                msgspec.json.decode(tools[0]) if len(tools) == 1 else [],
            )

    def _join_threads(self) -> None:
        """Joins a call to the one that it goes on from, where no trace holds them both.

        A rating is about one answer, with the tool calls that led to it, so it ends a thread.
        """
        self._db.execute(
            "UPDATE calls SET follows = earlier.leads FROM calls AS earlier "
            "WHERE calls.follows != '' AND earlier.response_id = calls.follows"
        )
        self._db.execute(
            "CREATE TABLE followers AS SELECT rowid AS call, follows, started FROM calls "
            "WHERE follows != '' AND (answers_tools OR NOT is_rated) ORDER BY started, length"
        )
        for call, follows, started in self._db.execute("SELECT * FROM followers"):
            [thread] = self._column("SELECT thread FROM calls WHERE rowid = ?", call)
            own = "SELECT rowid FROM calls WHERE thread = ? AND leads = ? LIMIT 1"
            leaders = self._column(own, thread, follows) or self._column(
                "SELECT rowid FROM calls WHERE leads = ? AND is_rated = 0 AND is_continued = 0 "
                "AND started <= ? ORDER BY started DESC LIMIT 1",
                follows,
                started,
            )
            for leader in leaders:
                [joint] = self._column("SELECT thread FROM calls WHERE rowid = ?", leader)
                self._db.execute("UPDATE calls SET is_continued = 1 WHERE rowid = ?", (leader,))
                if joint != thread:
                    self._db.execute(
                        "UPDATE calls SET thread = ? WHERE thread = ?", (joint, thread)
                    )

    def _column(self, query: str, *values: object) -> list[Any]:
        return [value for (value,) in self._db.execute(query, values)]

    def _unpacked(self, body: bytes) -> Spooled:
        return msgspec.json.decode(self._unpacker.decompress(body), type=Spooled)
