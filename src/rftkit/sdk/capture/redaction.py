"""Passes every text of a captured call through its owner's function."""

import functools
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rftkit.sdk.capture.record import Json

# The APIs' own words and ids. A transcript would be unreadable without them.
_STRUCTURE = frozenset(
    {
        *("role", "type", "status", "id", "tool_call_id", "tool_use_id", "toolUseId", "call_id"),
        *("previous_response_id", "reasoning_effort", "effort", "tool_choice", "truncation"),
        *("mode", "reasoning_config", "maxReasoningEffort", "verbosity"),
    }
)
# In these, every field is the user's, whatever its name.
_DATA = ("input", "json", "arguments")


def redacted(calls: list[Json], hook: Callable[[str], str]) -> list[Json]:
    # Each text is asked about once, so that a history stays the same from one call to the next.
    @functools.cache
    def redact(text: str) -> str:
        if not isinstance(result := hook(text), str):
            raise TypeError(f"it must return text, not {type(result).__name__}")
        return result

    def walk(value: Any, is_data: bool = False) -> Any:
        if isinstance(value, list):
            return [walk(item, is_data) for item in value]
        if isinstance(value, dict):
            if is_data:
                return {redact(key): walk(item, True) for key, item in value.items()}
            return {key: field(key, item) for key, item in value.items()}
        if is_data and type(value) in (int, float):  # A card's number may be one.
            return value if redact(str(value)) == str(value) else redact(str(value))
        return redact(value) if isinstance(value, str) else value

    def field(key: str, value: Any) -> Any:
        if key in _STRUCTURE and isinstance(value, str):
            return value
        if key == "arguments" and isinstance(value, str):
            with suppress(json.JSONDecodeError):
                return json.dumps(walk(json.loads(value), True), ensure_ascii=False)
        return walk(value, key == "json" or (key in _DATA and isinstance(value, dict)))

    return [call | {name: walk(call[name]) for name in ("request", "reply")} for call in calls]
