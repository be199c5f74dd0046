"""Finds the transcripts in a file, a folder, a run's folder, captured calls or S3."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.records import Transcript
from rftkit.sdk.capture.storage import storage_for
from rftkit.sources import Source
from rftkit.sources.reading import SUFFIXES
from rftkit.transcripts.captured import CapturedCall, Skips, id_in, read_calls
from rftkit.transcripts.forms.bedrock import is_body_file
from rftkit.transcripts.groups import group_of
from rftkit.transcripts.reading import Reader
from rftkit.transcripts.replies import Faults, describe_faults
from rftkit.transcripts.tally import Tally

CAPTURED = "Captured calls"


def read_transcripts(
    source: str,
    warn: Callable[[str], None],
    root: Path = Path(),
    faults: Faults | None = None,
    *,
    groups: Sequence[str] = (),
    reward_from: str | None = None,
    tally: Tally | None = None,
) -> Iterator[Transcript]:
    """Each transcript in `source`, or in its `groups`. A bad one is skipped, and named to `warn`.

    Replies that are not learned for a fault of theirs are counted in `faults`. A source with no
    transcript that can be used is a `UsageError`.
    """
    faults = Faults() if faults is None else faults
    tally = Tally() if tally is None else tally
    opened = Source(source, "transcript", root)
    missing = set(groups)
    is_empty = True
    try:
        for transcript in all_transcripts(opened, warn, faults, tally, reward_from):
            is_empty = False
            if not groups:
                yield transcript
            elif group_of(transcript) in groups:
                missing.discard(group_of(transcript))
                yield transcript
    finally:
        for warning in tally.warnings():
            warn(warning)
    if is_empty:
        raise nothing_usable(source, faults, tally)
    if missing:
        raise UsageError(
            f"{source} has no group {', '.join(sorted(missing))}. "
            f"`rftkit transcripts summary {source}` lists its groups."
        )


def all_transcripts(
    source: Source,
    warn: Callable[[str], None],
    faults: Faults,
    tally: Tally,
    reward_from: str | None = None,
    on_call: Callable[[CapturedCall], None] = lambda call: None,
) -> Iterator[Transcript]:
    """Those of files, then of logs, then of captured calls, each of which `on_call` is shown."""
    captured = []
    with closing(Reader(source, faults, tally)) as reader:
        for name in source.names():
            if id_in(name):
                captured.append(source.files.location(name))
            elif not is_body_file(name):
                yield from reader.file(name, warn)
        yield from reader.traces(reward_from)
    if not captured:
        return
    skips = Skips(warn)
    for call in read_calls(captured, storage_for(captured[0]), warn):
        tally.forms[CAPTURED] += 1
        on_call(call)
        try:
            yield from call.transcripts(faults)
        except ValueError as error:
            skips.add(call.name, error)
    skips.close()


def nothing_usable(source: str, faults: Faults, tally: Tally) -> UsageError:
    sentences = [f"{source} has no usable transcript."]
    if tally.passed:
        held = ", ".join(f"{count:,} {what}" for what, count in tally.passed.items())
        sentences.append(f"It holds {held}.")
    else:
        sentences.append(
            "One is a JSON object whose `messages` hold an assistant's reply, a logged model "
            "call, or a rollout that did not fail. In a folder, they are read from files that "
            f"end in {', '.join(SUFFIXES)}."
        )
    return UsageError(" ".join([*sentences, describe_faults(faults)]).rstrip())
