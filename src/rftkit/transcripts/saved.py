"""The transcripts that a run has chosen, in files of its own."""

from collections.abc import Iterable
from pathlib import Path

import orjson

from rftkit.errors import UsageError
from rftkit.files import save_in_run
from rftkit.records import Transcript
from rftkit.transcripts.formats import to_line

TRAINED_FILE, TEACHER_FILE = "warm_start/trained.jsonl", "warm_start/teacher.jsonl"
"""In a run's folder: what its warm start trains on, and all that its teacher has got right."""


def save_transcripts(path: Path, transcripts: Iterable[Transcript]) -> None:
    save_in_run(path, map(to_line, transcripts))


def load_transcripts(path: Path) -> list[Transcript]:
    """Exactly what was saved, whatever the rules were then: the run's steps count on its order."""
    try:
        with path.open("rb") as file:
            return list(map(_from_line, file))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise UsageError(
            f"{path} is missing or damaged. Put it back, or start a new run."
        ) from None


def _from_line(line: bytes) -> Transcript:
    row = orjson.loads(line)
    return Transcript(
        id=row.pop("id"),
        messages=row.pop("messages"),
        tools=row.pop("tools", []),
        reward=row.pop("reward", None),
        model=row.pop("model", ""),
        options=row,
    )
