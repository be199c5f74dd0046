"""Finds the transcripts in a file, a folder, a run's folder, captured calls or S3."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, filterfalse, tee
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.records import Transcript
from rftkit.sources import Parsed, Report, Source
from rftkit.sources.reading import SUFFIXES, is_data
from rftkit.sources.rows import is_messages
from rftkit.transcripts.captured import CapturedCall, Skips, is_captured, read_listed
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
    found = False
    for transcript in transcripts_of(read_source(source, warn, root, faults), warn, faults):
        found = True
        yield transcript
    if not found:
        raise nothing_usable(source, faults)


def read_source(
    source: str, warn: Callable[[str], None], root: Path, faults: Faults
) -> Iterator[Transcript | CapturedCall]:
    """What is in `source`. Captured calls are left untranslated, as only some may be needed."""
    opened = Source(source, "transcript", root)
    first, for_files, for_calls = tee(opened.names(lambda n: is_data(n) or is_captured(n)), 3)
    files = (
        each
        for name in filterfalse(is_captured, for_files)
        for each in transcripts_in_file(opened, name, warn, faults)
    )
    calls = _calls(opened, filter(is_captured, for_calls), warn)
    # Whichever kind is listed first is read first, so that the listing need not run ahead.
    return chain(calls, files) if is_captured(next(first, "")) else chain(files, calls)


def transcripts_of(
    found: Iterable[Transcript | CapturedCall], warn: Callable[[str], None], faults: Faults
) -> Iterator[Transcript]:
    skips = Skips(warn)
    for each in found:
        if isinstance(each, Transcript):
            yield each
            continue
        try:
            yield from each.transcripts(faults)
        except ValueError as error:
            skips.add(each.name, error)
    skips.close()


def nothing_usable(source: str, faults: Faults) -> UsageError:
    return UsageError(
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


def _calls(
    source: Source, names: Iterator[str], warn: Callable[[str], None]
) -> Iterator[CapturedCall]:
    if first := next(names, None):
        located = map(source.files.location, chain([first], names))
        yield from read_listed(located, source.files.location(source.address), warn)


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
