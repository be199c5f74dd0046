"""Recognises a provider's rate limit in any client's exception, and says how long to wait."""

import math
import random
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from rftkit.sdk.outages import exception_chain

LONGEST_WAIT = 1800.0
"""After so many seconds of waiting, a limit is taken for an outage."""

_TYPE_NAME = re.compile(r"Throttl|RateLimit|TooManyRequests")
# Anthropic answers 529 when it is overloaded.
_STATUSES = (429, 529)
# OpenAI's 429s for an account with no credit, and for a request above the limit by itself.
_WOULD_LAST = re.compile(r"insufficient_quota|exceeded your current quota|Request too large for")
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0

# The agent may seed the module's own generator, or rely on its sequence.
_dice = random.SystemRandom()


class Patience:
    """Waits for as long as the provider asks, or else twice as long each time."""

    def __init__(self) -> None:
        self._waited = 0.0
        self._pause = _FIRST_PAUSE

    def pause_after(self, error: BaseException) -> float | None:
        """The seconds to wait before the same call is sent again, or None if that is no use."""
        if not any(map(_is_rate_limit, exception_chain(error))) or _WOULD_LAST.search(str(error)):
            return None
        pause = asked_pause(error)
        if pause is None:
            pause = self._pause
            self._pause = min(2 * pause, _LONGEST_PAUSE)
        # Calls that were refused together must not all come back together.
        pause += _dice.uniform(0.01, 0.01 + pause / 10)
        self._waited += pause
        return pause if self._waited <= LONGEST_WAIT else None


def asked_pause(error: BaseException) -> float | None:
    """The seconds that the provider has asked its caller to wait, if it has."""
    return next((each for link in exception_chain(error) for each in _asked_pauses(link)), None)


def _is_rate_limit(error: BaseException) -> bool:
    if _TYPE_NAME.search(type(error).__name__):
        return True
    holders = (error, getattr(error, "response", None))
    return any(getattr(each, "status_code", None) in _STATUSES for each in holders)


def _asked_pauses(error: BaseException) -> Iterator[float]:
    """What the reply's headers ask for, wherever this client keeps them."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(response, "headers", None)
    for each in filter(None, (getattr(error, "litellm_response_headers", None), headers)):
        for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
            with suppress(TypeError, ValueError):
                seconds = _seconds_in(each.get(name)) * unit
                if 0 <= seconds < math.inf:
                    yield seconds


def _seconds_in(header: str) -> float:
    """`Retry-After` is a number or a date."""
    try:
        return float(header)
    except ValueError:
        from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

        return parsedate_to_datetime(header).timestamp() - time.time()
