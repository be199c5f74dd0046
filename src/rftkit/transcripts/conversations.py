"""Turns a data set's row into a transcript, in whichever trainer's spelling it is."""

from rftkit.records import Json, Transcript
from rftkit.sdk.capture.endings import is_whole
from rftkit.sources.rows import within_limits
from rftkit.transcripts.formats import from_row, parsed
from rftkit.transcripts.replies import Faults
from rftkit.transcripts.spellings import langchain, marks, messages, requests
from rftkit.transcripts.spellings.values import as_text, first_of, truth_of, with_names_folded
from rftkit_adapters._streams import ENDING_FIELDS

_READ = frozenset({*requests.FIELDS, "id", "reward", "model", "schemaVersion", *ENDING_FIELDS})
# What an API adds to a message, which says nothing of how to learn it.
_HARMLESS = frozenset({"id", "type", "annotations", "cache_control", "provider_specific_fields"})
_MAY_BE_TEXT = ("messages", "tools", "functions", "toolConfig")
_MEDIA = ("images", "videos", "audios")
_EMPTY: tuple[object, ...] = (None, "", [], {})


def from_conversation(row: Json, faults: Faults) -> tuple[Transcript, list[str]]:
    """The transcript, and the fields that were not read. Raises `ValueError` as `from_row` does."""
    row = within_limits(row) | {name: parsed(row, name) for name in _MAY_BE_TEXT}
    if not messages.are_messages(row["messages"]):
        raise ValueError("it has no `messages`, a list of objects that each have a `role`")
    for name in _MEDIA:
        if row.get(name) not in _EMPTY:
            raise ValueError(f"it has `{name}`, and only text can be trained on")
    for holder in (row, *row["messages"]):
        if (ending := as_text(first_of(holder, *ENDING_FIELDS))) and not is_whole(ending):
            raise ValueError(f"a reply in it ended with {ending[:20]!r}, and so is not whole")
    row = marks.with_reward(marks.with_masks_on_messages(row))
    unread = [name for name in row if name not in _READ and row[name] not in _EMPTY]
    unread += [f"messages.{name}" for each in row["messages"] for name in _unread_in(each)]
    return from_row(requests.plain_request(row), faults, messages.mended), unread


def _unread_in(message: Json) -> list[str]:
    if langchain.is_langchains(message) or messages.is_responses_item(message):
        return []
    folded = with_names_folded(message, messages.FIELDS)
    names = [name for name in folded if name not in (*messages.FIELDS, *_HARMLESS, *ENDING_FIELDS)]
    if truth_of(folded.get("label")) is not None:
        names.remove("label")
    return [name for name in names if folded[name] not in _EMPTY]
