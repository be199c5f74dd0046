"""What the readers yield, and the limits of a row."""

from collections.abc import Iterable
from typing import Any

import orjson

from rftkit.records import Json

MAX_DEPTH = 64
MAX_ROW_BYTES = 16 * 2**20
# What data sets call their prompt, the likeliest first.
USUAL_PROMPT_NAMES = ("question", "instruction", "problem", "query", "input", "text", "task")

Parsed = Iterable[tuple[int, Any]]
"""What a reader yields: each value, after the number of the line or row that it starts on."""


def is_messages(value: object) -> bool:
    """Whether this is a conversation in OpenAI's chat shape."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(message, dict) and "role" in message for message in value)
    )


def within_limits(row: Json) -> Json:
    """The row, unless it is too large or too deep. Then it raises `ValueError`."""
    try:
        encoded = orjson.dumps(row)
    except TypeError as error:
        raise ValueError(f"it cannot be sent as JSON ({error})") from None
    if len(encoded) > MAX_ROW_BYTES:
        raise ValueError(f"it is larger than {MAX_ROW_BYTES // 2**20} MiB")
    # Counting brackets spares nearly every row the walk.
    if encoded.count(b"{") + encoded.count(b"[") > MAX_DEPTH and _depth(row) > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return row


def _depth(value: Json | list[Any]) -> int:
    items = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(item) for item in items if isinstance(item, dict | list)), default=0)
