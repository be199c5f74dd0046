"""The ways that one request to the judge fails."""


class JudgeFailure(Exception):
    """A failure that another attempt might not meet, such as an outage."""


class Unusable(JudgeFailure):
    """The judge answered, but not with scores."""

    def __init__(self, reason: str, reply: str) -> None:
        super().__init__(reason)
        self.reply = reply


class TooLong(Unusable):
    """The group overflows the judge's context window. Shorter transcripts might fit."""
