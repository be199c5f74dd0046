"""Other trainers' marks on what is good: masks on replies, and labels on rows."""

from typing import Any

from rftkit.records import Json
from rftkit.transcripts.spellings.values import object_in, truth_of, with_names_folded

_WEIGHTS = (
    *("weight", "loss", "train", "trainable", "training"),
    *("loss_mask", "loss_weight", "loss_scale", "step_loss_mask"),
)
# These are true of what is not learned.
_MASKS = ("mask", "masked")
MESSAGE_FIELDS = (*_WEIGHTS, *_MASKS)

_LABELS = ("label", "kto_tag")
ROW_FIELDS = ("reward", "score", "metadata", *_LABELS, *_WEIGHTS)


def is_learned(reply: Json) -> bool:
    """False if any of a reply's marks keeps it as history."""
    weights = [_flag(name, reply[name]) for name in _WEIGHTS if reply.get(name) is not None]
    masks = [_flag(name, reply[name]) for name in _MASKS if reply.get(name) is not None]
    return all(weights) and not any(masks)


def with_masks_on_messages(row: Json) -> Json:
    """The row, with a mask that it has for all its messages, or for each, moved onto them."""
    row = dict(row)
    for name in _WEIGHTS:
        marks = row.get(name)
        # A number under `loss` is more likely one that was measured.
        if isinstance(marks, bool) or (marks in (0, 1) and name != "loss"):
            marks = [marks] * len(row["messages"])
        if isinstance(marks, list) and len(marks) == len(row["messages"]):
            pairs = zip(row["messages"], marks, strict=True)
            row["messages"] = [_marked(message, name, mark) for message, mark in pairs]
            del row[name]
    return row


def with_reward(row: Json) -> Json:
    """The row, with whatever rates it as `reward`. The fields that said so are gone."""
    row = dict(row)
    # A label that is a number may as well be a class.
    labels = [truth_of(row.pop(name)) for name in _LABELS if truth_of(row.get(name)) is not None]
    metadata = with_names_folded(object_in(row.get("metadata")), ("reward", "score"))
    if False in labels:
        row["reward"] = 0
    elif row.get("reward") is not None:
        return row
    elif labels:
        row["reward"] = 1
    elif _is_number(row.get("score")):
        row["reward"] = row.pop("score")
    elif given := [name for name in ("reward", "score") if _is_number(metadata.get(name))]:
        row["reward"] = metadata.pop(given[0])
        row["metadata"] = metadata
    return row


def _marked(message: Json, name: str, mark: Any) -> Json:
    return message if _flag(name, mark) else {**message, name: 0}


def _flag(name: str, value: Any) -> bool:
    if (truth := truth_of(value)) is not None:
        return truth
    if _is_number(value) and float(value) in (0, 1):
        return bool(float(value))
    raise ValueError(f"a `{name}` is {str(value)[:20]!r}, and must be 0 or 1")


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True
