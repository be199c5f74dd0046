"""Finds the transcripts in a file, a folder, a run's folder, captured calls or S3."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.records import Transcript
from rftkit.sdk.capture.storage import storage_for
from rftkit.store import Store
from rftkit.store.json_lines import rollout_lines
from rftkit.tasks.arrow import read_parquet
from rftkit.tasks.fetching import fetch
from rftkit.tasks.json_files import read_json
from rftkit.tasks.report import Report
from rftkit.tasks.rows import Parsed, is_messages
from rftkit.tasks.text import decode_text
from rftkit.transcripts.captured import Skips, id_in, location, read_calls
from rftkit.transcripts.formats import from_row
from rftkit.transcripts.listing import files_in, is_run
from rftkit.transcripts.replies import Faults, describe_faults
from rftkit.transcripts.rollouts import from_export

_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet")


def read_transcripts(
    source: str, warn: Callable[[str], None], root: Path = Path(), faults: Faults | None = None
) -> Iterator[Transcript]:
    """Each transcript in `source`, a file at a time. A bad one is skipped, and named to `warn`.

    Replies that are not learned for a fault of theirs are counted in `faults`. A source with no
    transcript that can be used is a `UsageError`.
    """
    faults = Faults() if faults is None else faults
    names = list(files_in(source, root, is_data))
    found = False
    files = (
        each
        for name in names
        if not id_in(name)
        for each in transcripts_in_file(name, root, warn, faults)
    )
    captured = [location(name, root) for name in names if id_in(name)]
    for transcript in chain(files, _captured(captured, warn, faults) if captured else ()):
        found = True
        yield transcript
    if not found:
        raise UsageError(
            f"{source} has no usable transcript. One is a JSON object whose `messages` hold an "
            "assistant's reply, or a rollout that did not fail. In a folder, they are read from "
            f"files that end in {', '.join(_SUFFIXES)}. {describe_faults(faults)}".rstrip()
        )


def transcripts_in_file(
    name: str, root: Path, warn: Callable[[str], None], faults: Faults
) -> Iterator[Transcript]:
    report = Report(name)
    try:
        yield from _transcripts(_rows(name, root, report), report, faults)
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


def _rows(name: str, root: Path, report: Report) -> Parsed:
    if is_run(path := root / Path(name).expanduser()):
        report.unit = "rollout"
        with Store.read(path) as store:
            yield from enumerate(map(json.loads, rollout_lines(store)), 1)
        return
    data = fetch(name, root, "transcript")
    if data.startswith(b"PAR1"):
        yield from read_parquet(data, report)
        return
    text = decode_text(data, name)
    # Joining files with `cat` leaves their byte-order marks at the start of lines.
    yield from read_json(text.replace("\n\ufeff", "\n"), report)


def is_data(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    return not name.startswith(".") and name.removesuffix(".gz").endswith(_SUFFIXES)
