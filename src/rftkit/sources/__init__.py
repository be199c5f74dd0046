"""One reader for tasks, transcripts and feedback: from a path, S3 or the hub to decoded rows."""

from rftkit.sources.reading import Source
from rftkit.sources.report import SourceReport
from rftkit.sources.rows import Parsed
from rftkit.sources.text import decode_text

__all__ = ["Parsed", "Source", "SourceReport", "decode_text"]
