"""What a handler returned or raised, in a form that can leave its process."""

import json
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from .errors import describe, is_outage


@dataclass(frozen=True)
class HandlerResult:
    """What a handler returned (if it streams, the event with its result), or what it raised.

    Once it has been encoded, `result` has only the fields that decide the outcome.
    """

    result: Any = None
    error: str | None = None
    outage: bool = False
    whole: Any = None

    @classmethod
    def raised(cls, error: BaseException) -> "HandlerResult":
        return cls(error=describe(error), outage=is_outage(error))

    @classmethod
    def decode(cls, text: str) -> "HandlerResult":
        return cls(**json.loads(text))

    def encode(self, whole: bool = False) -> str:
        """One line of JSON. With `whole` it also has all of the result, which a grader reads."""
        try:
            sent = {**vars(self), "result": _outcome_fields(self.result)}
            sent["whole"] = self.result if whole else None
            return json.dumps(sent, default=to_json)
        except Exception as error:
            return json.dumps({"error": f"The agent's result cannot be sent: {describe(error)}"})


def stream_result(kept: Any, event: Any) -> Any:
    """Folds a stream into its result: the last event with a reward or a failure, else the last."""
    return kept if _is_result(kept) and not _is_result(event) else event


def _outcome_fields(result: Any) -> Any:
    is_number = isinstance(result, numbers.Number) or getattr(result, "shape", None) in ((), (1,))
    if is_number or result is None:
        return result
    kept = {name: _field(result, name) for name in ("reward", "status", "error", "cause")}
    if isinstance(metrics := _field(result, "metrics"), Mapping):
        # Whatever else is in there must not make the reward unsendable.
        kept["metrics"] = {k: _scalar(v) for k, v in metrics.items() if isinstance(k, str)}
    return kept


def to_json(value: Any) -> Any:
    """The `default` of a JSON encoder, for the arrays, decimals and models that agents return."""
    for method in ("tolist", "model_dump", "__float__"):
        if hasattr(value, method):
            return getattr(value, method)()
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return dict(value) if isinstance(value, Mapping) else str(value)


def _scalar(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    try:
        return float(value)
    except Exception:  # Another library's `__float__` may raise anything.
        return type(value).__name__


def _is_result(event: Any) -> bool:
    ended = str(_field(event, "status")) in ("error", "skipped")
    return ended or _field(event, "reward") is not None


def _field(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
