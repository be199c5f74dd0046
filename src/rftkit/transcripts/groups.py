"""A log often mixes several agents. The transcripts of one share a model and a system prompt."""

import re
from functools import lru_cache

from rftkit.chat.messages import content_text
from rftkit.records import Transcript
from rftkit.tasks.splits import digest_of
from rftkit.transcripts.authors import authors_of

_WITH_A_DIGIT = re.compile(r"\b[^\W\d]*\d\w*")


def system_prompt_of(transcript: Transcript) -> str:
    first = transcript.messages[0]
    return content_text(first) if first["role"] == "system" else ""


def group_of(transcript: Transcript) -> str:
    """A short name, which is the same in every source."""
    return _name(transcript.model, system_prompt_of(transcript))


@lru_cache(maxsize=64)
def _name(model: str, prompt: str) -> str:
    # A prompt often holds the date or a customer's number.
    words = _WITH_A_DIGIT.sub("0", prompt).split()
    return f"g{digest_of([sorted(authors_of(model)), words])[:7]}"
