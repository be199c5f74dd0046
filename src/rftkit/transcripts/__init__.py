"""Transcripts: conversations from any model, read from files, folders, S3 and runs."""

from rftkit.transcripts.formats import to_line
from rftkit.transcripts.saved import save_transcripts
from rftkit.transcripts.sources import read_transcripts

__all__ = ["read_transcripts", "save_transcripts", "to_line"]
