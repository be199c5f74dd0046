"""Our own rollouts, from a run's folder or from `rftkit export`."""

from collections.abc import Iterator

from rftkit.records import Json
from rftkit.transcripts.forms.items import ExportedRollout, Item

NAME = "rftkit's rollouts"


def recognises(row: Json) -> bool:
    return "turns" in row and "conversations" not in row


def read(row: Json) -> Iterator[Item]:
    yield ExportedRollout(row)
