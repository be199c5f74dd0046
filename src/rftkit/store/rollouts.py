"""Reading rollouts, and the writes that the runtime makes as one unfolds."""

import asyncio
import json
import sqlite3
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from rftkit.records import (
    Cause,
    Credit,
    Failure,
    Json,
    RolloutRecord,
    Slot,
    Status,
    Trajectory,
    Turn,
)
from rftkit.store.database import Reader
from rftkit.store.turns import Base, DeltaBases, NewTurn, StoredConversation, compress, encode
from rftkit.store.writer import Writer

UNSETTLED = "unsettled"
"""In the receipts of a rollout that is ready, but whose agent the trainer still waits for."""

IS_OPEN = f"(status = 'pending' OR (status = 'ready' AND instr(receipts, '\"{UNSETTLED}\": true')))"

INTERRUPTED = Failure(
    Cause.INTERRUPTED, "The process that ran this rollout stopped before the rollout ended."
)


def rollout_from(row: tuple[Any, ...]) -> RolloutRecord:
    """Build the record from a whole row, which in older formats lacks the last columns."""
    policy_step, status, rewards, cause, error, consumed, started, ended, score, details = row[7:17]
    metrics, answered_by, waited, final_reward, advantage = (row[19:] + (None,) * 5)[:5]
    return RolloutRecord(
        id=row[1],
        slot=None if row[2] is None else Slot(*row[2:7]),
        policy_step=policy_step,
        status=Status(status),
        rewards=rewards and json.loads(rewards),
        failure=cause and Failure(Cause(cause), error),
        consumed=bool(consumed),
        started_at=started,
        ended_at=ended,
        score=score,
        score_details=details and json.loads(details),
        metrics=metrics and json.loads(metrics),
        answered_by=answered_by,
        waited=waited or 0.0,
        credit=advantage and Credit(final_reward, json.loads(advantage)),
    )


class Saved(NamedTuple):
    """What the runtime needs to answer for a rollout that is no longer in its memory."""

    rollout: RolloutRecord
    secret_digest: bytes | None
    receipts: Json


class Recorder:
    """The runtime's writes. Each is queued by its call, and resolves once it is on disk."""

    def __init__(self, writer: Writer, reader: Reader) -> None:
        self._writer = writer
        self._reader = reader
        self._bases = DeltaBases(reader)

    def add_rollout(
        self, rollout: RolloutRecord, secret_digest: bytes | None
    ) -> "asyncio.Future[int]":
        """Add the rollout unless it is there. The result counts the attempts at its slot."""
        slot = rollout.slot
        place = (slot.split, slot.step, slot.group, slot.index) if slot else (None,) * 4
        start = (rollout.policy_step, rollout.status.value, rollout.started_at, secret_digest)

        def write(db: sqlite3.Connection) -> int:
            db.execute(
                'INSERT OR IGNORE INTO rollouts (id, task_id, split, step, "group", "index", '
                "policy_step, status, started_at, secret_digest, answered_by) "
                "VALUES (?,?,?,?,?,?,?,?,?,?,?)",
                (rollout.id, slot and slot.task_id, *place, *start, rollout.answered_by),
            )
            count = db.execute(
                'SELECT count(*) FROM rollouts WHERE (split, step, "group", "index") = (?,?,?,?)',
                place,
            )
            return int(count.fetchone()[0])

        return self._writer.submit(write)

    def update_rollout(
        self, rollout: RolloutRecord, receipts: Json, unreceived: Iterable[int]
    ) -> "asyncio.Future[None]":
        """Record how a rollout stopped sampling, and which of its turns came too late."""
        failure, numbers = rollout.failure, list(unreceived)
        values = (
            rollout.status.value,
            rollout.rewards and json.dumps(rollout.rewards),
            failure and failure.cause.value,
            failure and failure.error,
            rollout.ended_at,
            json.dumps(receipts),
            rollout.metrics and json.dumps(rollout.metrics),
            rollout.waited,
            rollout.id,
        )

        def write(db: sqlite3.Connection) -> None:
            db.execute(
                "UPDATE rollouts SET "
                "(status, rewards, cause, error, ended_at, receipts, metrics, waited) "
                "= (?,?,?,?,?,?,?,?) WHERE id = ?",
                values,
            )
            _mark_unreceived(db, rollout.id, numbers)

        written = self._writer.submit(write)
        # Not sooner: a turn that is queued ahead of this write has yet to be remembered.
        written.add_done_callback(lambda _: self._bases.forget(rollout.id))
        return written

    async def add_turn(
        self, rollout_id: str, number: int, turn: Turn | NewTurn, request_digest: bytes
    ) -> None:
        """Record a rollout's call `number`, counted from 1, as received by its agent."""
        text = encode(turn)
        conversation = hash(msgspec.json.encode(turn.request.get("messages", [])[:1]))
        base = self._bases.closest(rollout_id, conversation, len(text)) if number > 1 else None
        values = (rollout_id, number, request_digest, base and base.number, compress(text, base))

        def write(db: sqlite3.Connection) -> None:
            db.execute(
                "INSERT INTO turns (rollout_id, number, request_digest, base, body) "
                "VALUES (?,?,?,?,?)",
                values,
            )

        await self._writer.submit(write)
        # Only now: nothing may be built on a turn that a full disk refused.
        self._bases.remember(rollout_id, conversation, Base(number, text))

    async def add_trajectory(self, trajectory: Trajectory) -> None:
        """Record a finished rollout of another store."""
        rollout = trajectory.rollout
        await self.add_rollout(rollout, None)
        for number, turn in enumerate(trajectory.turns, 1):
            await self.add_turn(rollout.id, number, turn, b"")
        await self.update_rollout(rollout, {}, ())

    def mark_unreceived(self, rollout_id: str, number: int) -> "asyncio.Future[None]":
        return self._writer.submit(lambda db: _mark_unreceived(db, rollout_id, [number]))

    async def interrupt_pending(self) -> None:
        await self._writer.submit(
            lambda db: db.execute(
                f"UPDATE rollouts SET (status, cause, error, ended_at) = (?,?,?,?) WHERE {IS_OPEN}",
                ("failed", INTERRUPTED.cause.value, INTERRUPTED.error, time.time()),
            ).close()
        )

    def saved(self, rollout_id: str) -> Saved | None:
        query = "SELECT secret_digest, receipts, * FROM rollouts WHERE id = ?"
        for row in self._reader.rows(query, rollout_id):
            return Saved(rollout_from(row[2:]), row[0], json.loads(row[1]))
        return None

    def latest_turns(self, rollout_id: str, count: int) -> list[tuple[int, bytes, bool]]:
        """Each one's number, request digest and whether it was received, newest first."""
        return self._reader.rows(
            "SELECT number, request_digest, received FROM turns WHERE rollout_id = ? "
            "ORDER BY number DESC LIMIT ?",
            rollout_id,
            count,
        )

    def conversation(self, rollout_id: str, number: int) -> StoredConversation | None:
        """What turn `number` leaves for a later call, or None if the agent never received it."""
        if number not in self.received_numbers(rollout_id):
            return None
        text = self._bases.turn_text(rollout_id, number)
        return msgspec.json.decode(text, type=StoredConversation)

    def received_numbers(self, rollout_id: str) -> list[int]:
        query = "SELECT number FROM turns WHERE rollout_id = ? AND received ORDER BY number"
        return [number for (number,) in self._reader.rows(query, rollout_id)]


def _mark_unreceived(db: sqlite3.Connection, rollout_id: str, numbers: list[int]) -> None:
    db.executemany(
        "UPDATE turns SET received = 0 WHERE rollout_id = ? AND number = ?",
        [(rollout_id, number) for number in numbers],
    )
