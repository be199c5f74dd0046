"""Reads for browsing a large run. None needs an index of its own, which recording would pay for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from rftkit.records import RolloutRecord, Split, Trajectory, Turn
from rftkit.store.database import Reader
from rftkit.store.rollouts import INTERRUPTED, IS_OPEN, rollout_from
from rftkit.store.turns import read_turns, turn_texts

Order = Literal["newest", "oldest", "highest", "lowest"]
Outcome = Literal["rewarded", "unrewarded", "pending"]

_UNREAD = Turn({}, {}, (), [], [], 0, 0, 0)
# The agent's total, else the judge's score. Most rollouts have one reward, which needs no parser.
_REWARD = """CASE WHEN cause IS NOT NULL THEN NULL
    WHEN instr(rewards, ',') THEN (SELECT sum(value) FROM json_each(rewards))
    ELSE coalesce(CAST(trim(rewards, '[]') AS REAL), score) END"""
_ORDERS = {
    "newest": "seq DESC",
    "oldest": "seq",
    "highest": f"{_REWARD} DESC, seq DESC",
    "lowest": f"{_REWARD} NULLS LAST, seq DESC",
}
_OUTCOMES = {
    "rewarded": f"{_REWARD} IS NOT NULL",
    "unrewarded": f"NOT ({{running}}) AND {_REWARD} IS NULL",
    "pending": "{running}",
}


@dataclass(frozen=True, slots=True)
class Filter:
    """Which rollouts to list.

    `among` keeps to the run's first so many rollouts, so that pages hold still as it grows.
    `causes` are recorded ones, with "" for none. `abandoned` says that no process is left to finish
    the pending rollouts, so that none is running and a trainer's count as interrupted.
    """

    among: int
    split: Split | None = None
    step: int | None = None
    task_id: str | None = None
    outcome: Outcome | None = None
    causes: Sequence[str] = ()
    min_reward: float | None = None
    max_reward: float | None = None
    abandoned: bool = False

    def sql(self) -> tuple[str, list[object]]:
        causes = json.dumps(self.causes) if self.causes else None
        conditions = {
            "seq <= ?": self.among,
            "split = ?": self.split,
            "step = ?": self.step,
            "task_id = ?": self.task_id,
            f"{_cause(self.abandoned)} IN (SELECT value FROM json_each(?))": causes,
            f"{_REWARD} >= ?": self.min_reward,
            f"{_REWARD} <= ?": self.max_reward,
        }
        wanted = {text: value for text, value in conditions.items() if value is not None}
        running = "FALSE" if self.abandoned else "status = 'pending'"
        outcome = [_OUTCOMES[self.outcome].format(running=running)] if self.outcome else []
        return " AND ".join([*wanted, *outcome]), list(wanted.values())


class Queries:
    """The dashboard's filters, counts and searches."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def rollout_count(self) -> int:
        return self._number("SELECT max(seq) FROM rollouts")

    def last_step(self) -> int:
        return self._number("SELECT max(step) FROM steps")

    def steps_with_alarms(self) -> int:
        # SQLite's JSON functions would refuse a record with a loss of NaN. Format 1 has `warnings`.
        is_quiet = """instr(record, '"alarms": []') OR instr(record, '"warnings": []')"""
        return self._number(f"SELECT sum(NOT ({is_quiet})) FROM steps")

    def steps_gone_back(self) -> int:
        return self._number(
            """SELECT count(*) FROM steps WHERE record GLOB '*"went_back_to": [0-9]*'"""
        )

    def last_rollout_time(self) -> float:
        """When the newest rollout began, or 0."""
        query = "SELECT started_at FROM rollouts ORDER BY seq DESC LIMIT 1"
        return next((float(started) for (started,) in self._reader.rows(query)), 0.0)

    def rewards_every(self, stride: int) -> list[float | None]:
        """The mean reward of one step in every `stride`, ending with the last."""
        query = "SELECT record FROM steps WHERE (? - step) % ? = 0 ORDER BY step"
        rows = self._reader.rows(query, self.last_step(), stride)
        return [json.loads(record)["reward_mean"] for (record,) in rows]

    def groups_begun(self, step: int) -> list[int]:
        query = "SELECT DISTINCT \"group\" FROM rollouts WHERE step = ? AND split = 'train'"
        return sorted(group for (group,) in self._reader.rows(query, step))

    def groups_without_credit(self) -> set[int]:
        """Those that a step consumed before store format 4."""
        query = 'SELECT DISTINCT "group" FROM rollouts WHERE trained AND advantage IS NULL'
        return {group for (group,) in self._reader.rows(query)}

    def task_ids(self, *splits: Split) -> list[str]:
        """Those of the tasks that have a rollout in any of these splits."""
        query = (
            "SELECT id FROM tasks WHERE id IN (SELECT task_id FROM rollouts "
            "WHERE split IN (SELECT value FROM json_each(?))) ORDER BY id"
        )
        return [id_ for (id_,) in self._reader.rows(query, json.dumps(splits))]

    def spans(self) -> list[tuple[float, float]]:
        """When each rollout ran. One whose process was killed is taken to end with the last."""
        return self._reader.rows(
            "SELECT started_at, CASE WHEN ended_at IS NULL THEN "
            "(SELECT max(coalesce(ended_at, started_at)) + 1 FROM rollouts) ELSE ended_at END "
            "FROM rollouts WHERE cause IS NOT 'interrupted' OR error IS NOT ?",
            INTERRUPTED.error,
        )

    def validation_sizes(self) -> dict[int, tuple[int, float]]:
        """By step, a validation's attempts, and the seconds from the first one to the last."""
        rows = self._reader.rows(
            "SELECT step, count(*), max(ended_at) - min(started_at) FROM rollouts "
            "WHERE step IN (SELECT step FROM evals) AND split = 'validation' GROUP BY step"
        )
        return {step: (count, seconds) for step, count, seconds in rows}

    def interrupted(self, split: Split, abandoned: bool) -> list[tuple[int, int, int]]:
        """A step, a group, and how many of its attempts were cut off by the end of a trainer."""
        return self._reader.rows(
            'SELECT step, "group", count(*) FROM rollouts '
            f"WHERE status != 'reward_received' AND split = ? AND {_cause(abandoned)} = "
            "'interrupted' GROUP BY 1, 2",
            split,
        )

    def is_open(self, rollout_id: str) -> bool:
        """Whether it waits for its agent: for a model call, or for a reward that is on its way."""
        return bool(self._number(f"SELECT {IS_OPEN} FROM rollouts WHERE id = ?", rollout_id))

    def count(self, wanted: Filter) -> int:
        where, values = wanted.sql()
        return self._number(f"SELECT count(*) FROM rollouts WHERE {where}", *values)

    def ids(self, wanted: Filter, order: Order, offset: int, limit: int) -> list[str]:
        where, values = wanted.sql()
        query = f"SELECT id FROM rollouts WHERE {where} ORDER BY {_ORDERS[order]} LIMIT ? OFFSET ?"
        return [id_ for (id_,) in self._reader.rows(query, *values, limit, offset)]

    def rollouts(self, ids: Sequence[str]) -> list[RolloutRecord]:
        query = "SELECT * FROM rollouts WHERE id IN (SELECT value FROM json_each(?))"
        found = {row[1]: row for row in self._reader.rows(query, json.dumps(ids))}
        return [rollout_from(found[id_]) for id_ in ids if id_ in found]

    def outline(self, rollout: RolloutRecord) -> Trajectory:
        """A trajectory without its prompts' token ids, which take most of the time to read."""
        return Trajectory(rollout, read_turns(self._reader, rollout.id, with_prompts=False))

    def counted(
        self, split: Split | None = None, step: int | None = None, group: int | None = None
    ) -> list[Trajectory]:
        """The rollouts that match, oldest first, with a blank in place of each turn.

        That is all that the rules of reward and blame go by, and no turn has to be read for it.
        """
        filters = {"split": split, "step": step, "group": group}
        wanted = {column: value for column, value in filters.items() if value is not None}
        where = " AND ".join(f'"{column}" = ?' for column in wanted) or "TRUE"
        turns = "SELECT count(*) FROM turns WHERE rollout_id = rollouts.id AND received"
        query = f"SELECT ({turns}), * FROM rollouts WHERE {where} ORDER BY seq"
        rows = self._reader.rows(query, *wanted.values())
        return [Trajectory(rollout_from(row[1:]), [_UNREAD] * row[0]) for row in rows]

    def may_mention(self, rollout_id: str, lowered: str) -> bool:
        """Looks through turns without parsing them, so the name of a field matches too."""
        needle = msgspec.json.encode(lowered)[1:-1]
        for _, text in turn_texts(self._reader, rollout_id):
            words = text[: text.rfind(b'"prompt_token_ids"')]
            if needle in (words.lower() if words.isascii() else words.decode().lower().encode()):
                return True
        return False

    def _number(self, query: str, *values: object) -> int:
        return int(self._reader.rows(query, *values)[0][0] or 0)


def _cause(abandoned: bool) -> str:
    left_open = f"CASE WHEN {IS_OPEN} AND split IS NOT NULL THEN 'interrupted' END"
    return f"coalesce(cause, {left_open if abandoned else 'NULL'}, '')"
