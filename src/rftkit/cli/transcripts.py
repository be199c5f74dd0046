"""`rftkit transcripts`: read transcripts, and manage captured calls and their feedback."""

import json
import sys
from dataclasses import asdict
from itertools import islice
from typing import Annotated

from typer import Argument, Option

from rftkit.cli.options import AsJson, say
from rftkit.console import printable_json
from rftkit.errors import UsageError
from rftkit.files import make_output_private

_Captured = Annotated[str, Argument(help="The folder or s3:// prefix that RFT_CAPTURE names.")]


def show(
    source: Annotated[
        str, Argument(help="A file, a folder, a run's folder or s3://bucket/prefix.")
    ],
    limit: Annotated[int | None, Option(min=1, help="Print only this many.")] = None,
) -> None:
    """Print transcripts as training reads them, as JSON Lines."""
    from rftkit.transcripts import read_transcripts, to_line
    from rftkit.transcripts.replies import Faults, describe_faults

    faults = Faults()
    transcripts = read_transcripts(source, _warn, faults=faults)
    lines = map(to_line, islice(transcripts, limit))
    make_output_private()
    sys.stdout.buffer.writelines(map(printable_json, lines))
    sys.stdout.flush()
    if faults:
        say(describe_faults(faults))


def feedback(
    source: _Captured,
    file: Annotated[str, Argument(help="A table with the columns id and reward.")],
    as_json: AsJson = False,
) -> None:
    """Give captured calls their rewards from a table, and print the summary."""
    from rftkit.transcripts.captured import CapturedCalls
    from rftkit.transcripts.feedback import add_feedback

    say(f"Stored feedback for {len(add_feedback(CapturedCalls(source), file, _warn)):,} calls.")
    summary(source, as_json)


def summary(source: _Captured, as_json: AsJson = False) -> None:
    """Count the captured calls of each model, with their mean feedback and its interval."""
    from rftkit.console import printable
    from rftkit.evaluation.feedback_summary import summarize
    from rftkit.transcripts.captured import CapturedCalls

    found = summarize(CapturedCalls(source), _warn)
    if not (found.models or found.unknown_ids):
        raise UsageError(f"{source} holds no captured call. Name the place that RFT_CAPTURE names.")
    print(json.dumps(asdict(found), indent=2) if as_json else printable(str(found)))


def delete(
    source: _Captured, ids: Annotated[list[str], Argument(help="The ids of the calls.")]
) -> None:
    """Delete captured calls and their feedback."""
    from rftkit.transcripts.captured import CapturedCalls

    captured = CapturedCalls(source)
    # The transcripts of a call that held several conversations are numbered after a slash.
    wanted = dict.fromkeys(each.partition("/")[0] for each in ids)
    unknown = [each for each in wanted if not captured.delete(each)]
    say(f"Deleted {len(wanted) - len(unknown):,} of {len(wanted):,} calls.")
    if unknown:
        raise UsageError(f"{source} has no call with the id {', '.join(unknown)}.")


def _warn(warning: str) -> None:
    say(f"warning: {warning}")
