"""Reads a source of tasks."""

from pathlib import Path

from rftkit.errors import UsageError
from rftkit.sources import Source, SourceReport
from rftkit.tasks.rows import Rows, usable_rows


def read_rows(
    source: str | Path,
    *,
    root: Path = Path(),
    prompt_column: str | None = None,
    encoding: str | None = None,
    split: str = "train",
) -> Rows:
    """Read a file under `root`, an `s3://` object or an `hf://` dataset.

    A bad row is skipped with a warning. A source with no usable row is a `UsageError`.
    `split` is the one to read from a dataset whose address names none.
    """
    report = SourceReport(str(source))
    parsed = Source(str(source), "task", root).table(
        report, prompt_column or "prompt", encoding, split
    )
    try:
        return usable_rows(parsed, report, prompt_column)
    except MemoryError:
        raise UsageError(f"{source} does not fit in memory. Train on a sample of it.") from None
