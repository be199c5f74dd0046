"""`rftkit transcripts`: see transcripts as a warm start will."""

import sys
from itertools import islice
from typing import Annotated

from typer import Argument, Option

from rftkit.cli.options import say


def show(
    source: Annotated[
        str, Argument(help="A file, a folder, a run's folder or s3://bucket/prefix.")
    ],
    limit: Annotated[int | None, Option(min=1, help="Print only this many.")] = None,
) -> None:
    """Print transcripts as training reads them, as JSON Lines."""
    from rftkit.transcripts import read_transcripts, to_line

    transcripts = read_transcripts(source, lambda warning: say(f"warning: {warning}"))
    sys.stdout.buffer.writelines(map(to_line, islice(transcripts, limit)))
    sys.stdout.flush()
