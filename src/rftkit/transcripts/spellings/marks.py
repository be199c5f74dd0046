"""Other trainers' marks on what is good: masks on replies, and labels on rows."""

from typing import Any

from rftkit.records import Json
from rftkit.transcripts.spellings.values import (
    first_of,
    list_in,
    object_in,
    truth_of,
    with_names_folded,
)

_WEIGHTS = (
    *("weight", "loss", "train", "trainable", "training"),
    *("loss_mask", "loss_weight", "loss_scale", "step_loss_mask"),
)
# These are true of what is not learned.
_MASKS = ("mask", "masked")
# Axolotl marks stretches of a reply's text.
_DETAILS = ("train_detail", "training_detail")
MESSAGE_FIELDS = (*_WEIGHTS, *_MASKS, *_DETAILS)

_LABELS = ("label", "kto_tag")
ROW_FIELDS = ("reward", "score", "metadata", *_LABELS, *_WEIGHTS, "masked")


def is_learned(reply: Json) -> bool:
    """False if any mark keeps it as history. A reply is learned whole, so a part's mark does."""
    parts = reply["content"] if isinstance(reply.get("content"), list) else []
    holders = [reply, *parts, *list_in(first_of(reply, *_DETAILS))]
    return all(_is_kept(each) for each in holders if isinstance(each, dict))


def is_row_learned(row: Json) -> bool:
    """Whether the marks of a row with one reply let it be learned."""
    [reply] = with_masks_on_messages({**row, "messages": [{"role": "assistant"}]})["messages"]
    return is_learned(reply)


def _is_kept(holder: Json) -> bool:
    weights = [_flag(name, holder[name]) for name in _WEIGHTS if holder.get(name) is not None]
    masks = [_flag(name, holder[name]) for name in _MASKS if holder.get(name) is not None]
    return all(weights) and not any(masks) and truth_of(holder.get("label")) is not False


def with_masks_on_messages(row: Json) -> Json:
    """The row, with a mask that it has for all its messages, or for each, moved onto them."""
    row = dict(row)
    if truth_of(row.get("masked")) is not None:
        row["weight"] = not truth_of(row.pop("masked")) and row.get("weight", True)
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
    if row.get("kto_tag") in (0, 1):
        row["kto_tag"] = bool(row["kto_tag"])
    # A `label` that is a number may as well be a class.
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
