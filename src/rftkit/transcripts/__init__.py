"""Transcripts: conversations from any model, read from files, folders, S3 and runs."""

from rftkit.transcripts.formats import save_transcripts, to_line
from rftkit.transcripts.sources import read_transcripts

__all__ = ["read_transcripts", "save_transcripts", "to_line"]
