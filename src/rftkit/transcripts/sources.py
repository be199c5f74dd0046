"""Finds the transcripts in a file, a folder, a run's folder, captured calls or S3."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.records import Transcript
from rftkit.sdk.capture.storage import storage_for
from rftkit.sources import Parsed, Report, Source
from rftkit.sources.reading import SUFFIXES
from rftkit.sources.rows import is_messages
from rftkit.transcripts.captured import Skips, id_in, read_calls
from rftkit.transcripts.formats import from_row
from rftkit.transcripts.replies import Faults, describe_faults
from rftkit.transcripts.rollouts import from_export


def read_transcripts(
    source: str, warn: Callable[[str], None], root: Path = Path(), faults: Faults | None = None
) -> Iterator[Transcript]:
    """Each transcript in `source`, a file at a time. A bad one is skipped, and named to `warn`.

    Replies that are not learned for a fault of theirs are counted in `faults`. A source with no
    transcript that can be used is a `UsageError`.
    """
    faults = Faults() if faults is None else faults
    opened = Source(source, "transcript", root)
    names = list(opened.names())
    found = False
    files = (
        each
        for name in names
        if not id_in(name)
        for each in transcripts_in_file(opened, name, warn, faults)
    )
    captured = [opened.files.location(name) for name in names if id_in(name)]
    for transcript in chain(files, _captured(captured, warn, faults) if captured else ()):
        found = True
        yield transcript
    if not found:
        raise UsageError(
            f"{source} has no usable transcript. One is a JSON object whose `messages` hold an "
            "assistant's reply, or a rollout that did not fail. In a folder, they are read from "
            f"files that end in {', '.join(SUFFIXES)}. {describe_faults(faults)}".rstrip()
        )


def transcripts_in_file(
    source: Source, name: str, warn: Callable[[str], None], faults: Faults
) -> Iterator[Transcript]:
    report = Report(name)
    try:
        yield from _transcripts(source.rows(report), report, faults)
    finally:
        for warning in report.warnings():
            warn(warning)


def _captured(
    names: list[str], warn: Callable[[str], None], faults: Faults
) -> Iterator[Transcript]:
    skips = Skips(warn)
    for call in read_calls(names, storage_for(names[0]), warn):
        try:
            yield from call.transcripts(faults)
        except ValueError as error:
            skips.add(call.name, error)
    skips.close()


def _transcripts(rows: Parsed, report: Report, faults: Faults) -> Iterator[Transcript]:
    for place, row in rows:
        try:
            row = {"messages": row} if is_messages(row) else row
            if not isinstance(row, dict):
                raise ValueError("it is not an object with `messages`")
            if "rftkit_capture" in row:
                raise ValueError("it is a captured call, whose file must keep its own name")
            is_export = "turns" in row and "messages" not in row
            found = from_export(row, faults) if is_export else [from_row(row, faults)]
        except ValueError as error:
            report.skip(place, str(error))
            continue
        for transcript in found:
            yield replace(transcript, source=f"{report.name}, {report.unit} {place}")
