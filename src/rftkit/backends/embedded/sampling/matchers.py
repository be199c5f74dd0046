"""Matchers for replies that a grammar binds only in part: after their thinking, or in a call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from llguidance import LLMatcher

from rftkit.chat.families import Thinking

_LOOK_BACK = 4

Decode = Callable[[Sequence[int]], str]


class Matcher(Protocol):
    """Follows one reply. A mask of None allows every token."""

    def compute_bitmask(self) -> bytes | None: ...

    def consume_token(self, token: int, /) -> bool: ...

    def get_error(self) -> str: ...


class AfterThought:
    """Leaves a thought to the one mask `thinking`, and what follows it to the matcher `after`.

    `first` follows a reply that may yet open a thought. It is None if the prompt has opened one.
    """

    def __init__(
        self,
        markers: Thinking,
        decode: Decode,
        first: Matcher | None,
        thinking: bytes | None,
        after: Matcher,
    ) -> None:
        self._markers, self._decode = markers, decode
        self._current, self._thinking, self._after = first, thinking, after
        self._latest: list[int] = []
        self._is_settled = False

    def compute_bitmask(self) -> bytes | None:
        return self._current.compute_bitmask() if self._current else self._thinking

    def consume_token(self, token: int, /) -> bool:
        if self._current and not self._current.consume_token(token):
            return False
        if not self._is_settled:
            self._latest.append(token)
            self._follow_the_thought()
        return True

    def get_error(self) -> str:
        return self._current.get_error() if self._current else ""

    def _follow_the_thought(self) -> None:
        if self._current:
            text = self._decode(self._latest).lstrip()
            if text.startswith(self._markers.open):
                self._current, self._latest = None, []
            else:
                self._is_settled = not self._markers.open.startswith(text)
            return
        # A token holds at least one byte, so this many cover the marker.
        del self._latest[: -len(self._markers.close)]
        if self._markers.close in self._decode(self._latest):
            self._current, self._is_settled = self._after, True


class StrictCalls:
    """Leaves a reply free, except that a call once opened is held to its schema.

    `calls` has an unused matcher for what follows each text that opens a call.
    """

    def __init__(
        self, calls: Mapping[str, LLMatcher], decode: Decode, encode: Callable[[str], list[int]]
    ) -> None:
        self._calls, self._decode, self._encode = calls, decode, encode
        self._longest = max(map(len, calls)) + _LOOK_BACK
        self._call: LLMatcher | None = None
        self._latest: list[int] = []

    def copy(self) -> "StrictCalls":
        return StrictCalls(self._calls, self._decode, self._encode)

    def compute_bitmask(self) -> bytes | None:
        return self._call.compute_bitmask() if self._call else None

    def consume_token(self, token: int, /) -> bool:
        if self._call:
            if not self._call.consume_token(token):
                return False
            self._call = None if self._call.is_accepting() else self._call
            return True
        self._latest = [*self._latest[-self._longest :], token]
        text = self._decode(self._latest)
        for opening, unused in self._calls.items():
            before, opened, written = text.partition(opening)
            # Bare JSON is a call only at the start of a reply, or after another.
            is_prose = opening.startswith("{") and before.removeprefix("<|python_tag|>").strip(
                "; \n"
            )
            if opened and not is_prose:
                self._latest, call = [], unused.deep_copy()
                # The token may reach past the opening.
                self._call = call if call.consume_tokens(self._encode(written)) else None
        return True

    def get_error(self) -> str:
        return self._call.get_error() if self._call else ""
