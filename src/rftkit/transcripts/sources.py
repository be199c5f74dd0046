"""Finds the transcripts in a file, a folder, a run's folder, captured calls or S3."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, filterfalse, tee
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.records import Transcript
from rftkit.sources import Source
from rftkit.sources.reading import SUFFIXES, is_data
from rftkit.transcripts.captured import CapturedCall, Skips, is_captured, read_listed
from rftkit.transcripts.findings import Findings
from rftkit.transcripts.forms.bedrock import is_body_file
from rftkit.transcripts.groups import group_of
from rftkit.transcripts.reading import TranscriptReader
from rftkit.transcripts.replies import Faults, describe_faults

CAPTURED = "Captured calls"


def read_transcripts(
    source: str,
    warn: Callable[[str], None],
    root: Path = Path(),
    faults: Faults | None = None,
    *,
    groups: Sequence[str] = (),
    reward_from: str | None = None,
    findings: Findings | None = None,
) -> Iterator[Transcript]:
    """Each transcript in `source`, or in its `groups`. A bad one is skipped, and named to `warn`.

    Replies that are not learned for a fault of theirs are counted in `faults`. A source with no
    transcript that can be used is a `UsageError`.
    """
    faults = Faults() if faults is None else faults
    findings = Findings() if findings is None else findings
    found = read_source(source, warn, root, faults, findings, groups, reward_from)
    is_empty = True
    for transcript in transcripts_of(found, warn, faults):
        is_empty = False
        yield transcript
    if is_empty:
        raise nothing_usable(source, faults, findings)


def read_source(
    source: str,
    warn: Callable[[str], None],
    root: Path,
    faults: Faults,
    findings: Findings,
    groups: Sequence[str] = (),
    reward_from: str | None = None,
) -> Iterator[Transcript | CapturedCall]:
    """What is in `source`. Captured calls are left untranslated, as only some may be needed.

    `reward_from` names the score that is a trace's reward.
    """
    opened = Source(source, "transcript", root)
    first, for_files, for_calls = tee(opened.names(lambda n: is_data(n) or is_captured(n)), 3)
    reader = TranscriptReader(opened, faults, findings)
    files = _in_files(reader, filterfalse(is_captured, for_files), warn, reward_from)
    calls = _calls(opened, filter(is_captured, for_calls), warn, findings)
    try:
        # Whichever kind is listed first is read first, so that the listing need not run ahead.
        found: Iterator[Transcript | CapturedCall] = (
            chain(calls, files) if is_captured(next(first, "")) else chain(files, calls)
        )
        if groups:
            found = _in_groups(transcripts_of(found, warn, faults), groups, source)
        yield from found
    finally:
        reader.close()
        for warning in findings.warnings():
            warn(warning)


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


def nothing_usable(source: str, faults: Faults, findings: Findings) -> UsageError:
    sentences = [f"{source} has no usable transcript."]
    if findings.passed:
        sentences.append(findings.describe_passed())
    else:
        sentences.append(
            "One is a JSON object whose `messages` hold an assistant's reply, a logged model "
            "call, or a rollout that did not fail. In a folder, they are read from files that "
            f"end in {', '.join(SUFFIXES)}."
        )
    return UsageError(" ".join([*sentences, describe_faults(faults)]).rstrip())


def _in_files(
    reader: TranscriptReader,
    names: Iterator[str],
    warn: Callable[[str], None],
    reward_from: str | None,
) -> Iterator[Transcript]:
    for name in filterfalse(is_body_file, names):
        yield from reader.file(name, warn)
    yield from reader.traces(reward_from)


def _calls(
    source: Source, names: Iterator[str], warn: Callable[[str], None], findings: Findings
) -> Iterator[CapturedCall]:
    if first := next(names, None):
        located = map(source.files.location, chain([first], names))
        for call in read_listed(located, source.files.location(source.address), warn):
            findings.forms[CAPTURED] += 1
            yield call


def _in_groups(
    transcripts: Iterable[Transcript], groups: Sequence[str], source: str
) -> Iterator[Transcript]:
    missing = set(groups)
    for transcript in transcripts:
        group = group_of(transcript)
        if group in groups:
            missing.discard(group)
            yield transcript
    if missing:
        raise UsageError(
            f"{source} has no group {', '.join(sorted(missing))}. "
            f"`rftkit transcripts summary {source}` lists its groups."
        )
