"""A run's rollouts as a Parquet table, with the columns of the JSON Lines export."""

import json
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from rftkit.records import Json
from rftkit.store.json_lines import rollout_lines
from rftkit.store.store import Store

# How much JSON goes into one row group, which is all that is in memory at a time.
_GROUP_BYTES = 8 << 20
# These have no fixed shape, so they stay JSON text.
_FREE_FORM, _FREE_FORM_IN_TURN = ("task", "metrics", "score_details"), ("request", "response")

_TIMES = [("started_at", pa.float64()), ("ended_at", pa.float64())]
_TURN = pa.struct(
    [
        *((name, pa.string()) for name in _FREE_FORM_IN_TURN),
        ("prompt_token_ids", pa.list_(pa.int32())),
        ("token_ids", pa.list_(pa.int32())),
        ("logprobs", pa.list_(pa.float64())),
        ("policy_step", pa.int64()),
        *_TIMES,
    ]
)
_SCHEMA = pa.schema(
    [
        *((name, pa.string()) for name in ("id", "task", "task_id", "split")),
        *((name, pa.int64()) for name in ("step", "group", "index")),
        ("status", pa.string()),
        ("trained", pa.bool_()),
        ("answered_by", pa.string()),
        ("rewards", pa.list_(pa.float64())),
        ("metrics", pa.string()),
        ("score", pa.float64()),
        *((name, pa.string()) for name in ("score_details", "cause", "error")),
        *_TIMES,
        ("turns", pa.list_(_TURN)),
    ]
)


def write_parquet(store: Store, file: BinaryIO) -> None:
    rows, size = [], 0
    with pq.ParquetWriter(file, _SCHEMA, compression="zstd") as writer:
        for line in rollout_lines(store):
            row = _as_text(json.loads(line), _FREE_FORM)
            row["turns"] = [_as_text(turn, _FREE_FORM_IN_TURN) for turn in row["turns"]]
            rows.append(row)
            if (size := size + len(line)) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
                rows, size = [], 0
        if rows:
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))


def _as_text(record: Json, fields: tuple[str, ...]) -> Json:
    for name in fields:
        if record[name] is not None:
            # Half of a surrogate pair becomes the escape that JSON has for it.
            text = json.dumps(record[name], ensure_ascii=False)
            record[name] = text.encode(errors="backslashreplace")
    return record
