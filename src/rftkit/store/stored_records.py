"""Reads a stored step or validation, of any format, as today's record."""

import json
import re

import msgspec

from rftkit.records import Alarm, Eval, Json, Step

_CODES = {
    "No group has signal, so no update was made": "no_signal",
    "Most groups are flat": "flat_groups",
    "Replies are cut off": "truncated_rate",
    "Tool calls are malformed": "malformed_rate",
    "The model never sees the tools": "tools_unseen",
    "No reply calls a tool": "tools_unused",
    "The sampler and the learner disagree": "logprob_mismatch",
    "Entropy is collapsing": "entropy_collapse",
}


def step_from(text: str) -> Step:
    record = _parsed(text)
    record["groups"] = {int(group): how for group, how in record["groups"].items()}
    warnings = record.pop("warnings", [])
    if "alarms" in record:
        record["alarms"] = [Alarm(**each) for each in record["alarms"]]
    else:
        record["alarms"] = [alarm_of(each) for each in warnings]
    return Step(**record)


def eval_from(text: str) -> Eval:
    record = _parsed(text)
    # Format 2 has no `lost`, but its ranking counts the rollouts that were not.
    if "lost" not in record and (ranking := record.get("ranking")):
        record["lost"] = max(0, record["tasks"] - int(ranking["finished"] + ranking["missed"]))
    return Eval(**record)


def alarm_of(warning: str) -> Alarm:
    """A warning of format 1, which was a sentence, as an alarm with a code."""
    headline, _, text = warning.partition(": ")
    if failed := re.match(r"(\d+) rollouts? failed with (\w+)", headline):
        return Alarm(failed[2], int(failed[1]), text, headline)
    if unscored := re.match(r"The judge left (\d+)", headline):
        return Alarm("unscored", int(unscored[1]), text, headline)
    if headline in _CODES:
        count = re.match(r"\d+", text)
        return Alarm(_CODES[headline], int(count[0]) if count else 1, text, headline)
    return Alarm("other", 1, warning)


def _parsed(text: str) -> Json:
    """msgspec is quicker, but refuses a loss of NaN and half of a surrogate pair."""
    try:
        record: Json = msgspec.json.decode(text)
    except msgspec.DecodeError:
        record = json.loads(text)
    return record
