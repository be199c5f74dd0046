"""Matchers for replies that a grammar binds only in part: after their thinking, or in a call."""

from collections.abc import Callable, Collection, Sequence

from llguidance import LLMatcher

from rftkit.backends.serving.sampler import Matcher, Rule
from rftkit.chat.families import Thinking

_LOOK_BACK = 4

Decode = Callable[[Sequence[int]], str]


class Compiled:
    """Holds a reply, or a part of one, to a grammar."""

    def __init__(self, matcher: LLMatcher, rule: Rule) -> None:
        self._matcher, self.rule = matcher, rule

    def copy(self) -> "Compiled":
        return Compiled(self._matcher.deep_copy(), self.rule)

    def compute_bitmask(self) -> bytes:
        return self._matcher.compute_bitmask()

    def consume_token(self, token: int, /) -> bool:
        return self._matcher.consume_token(token)

    def is_accepting(self) -> bool:
        return self._matcher.is_accepting()

    def get_error(self) -> str:
        return self._matcher.get_error()


class AfterThought:
    """Leaves a thought free, and what follows it to the matcher `after`.

    With the mask `unending`, the thought cannot end the reply.
    `first` follows a reply that may yet open a thought. It is None if the prompt has opened one.
    """

    def __init__(
        self,
        markers: Thinking,
        decode: Decode,
        first: Matcher | None,
        unending: bytes | None,
        after: Matcher,
    ) -> None:
        self._markers, self._decode = markers, decode
        self._current, self._unending, self._after = first, unending, after
        self._latest: list[int] = []
        self._is_settled = False

    @property
    def rule(self) -> Rule:
        return self._current.rule if self._current else Rule(may_end=self._unending is None)

    def compute_bitmask(self) -> bytes | None:
        return self._current.compute_bitmask() if self._current else self._unending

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

    `call_after(opening, written)` gives a matcher for the rest of a call that began with one of
    the `openings` and then `written`, or None if no call begins so.
    """

    def __init__(
        self,
        openings: Collection[str],
        call_after: Callable[[str, str], Compiled | None],
        decode: Decode,
    ) -> None:
        self._openings, self._call_after, self._decode = openings, call_after, decode
        self._longest = max(map(len, openings)) + _LOOK_BACK
        self._call: Compiled | None = None
        self._latest: list[int] = []

    def copy(self) -> "StrictCalls":
        return StrictCalls(self._openings, self._call_after, self._decode)

    @property
    def rule(self) -> Rule:
        return self._call.rule if self._call else Rule()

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
        for opening in self._openings:
            before, opened, written = text.partition(opening)
            # Bare JSON is a call only at the start of a reply, or after another.
            is_prose = opening.startswith("{") and before.removeprefix("<|python_tag|>").strip(
                "; \n"
            )
            if opened and not is_prose:
                self._latest = []
                self._call = self._call_after(opening, written)  # The token may reach past it.
        return True

    def get_error(self) -> str:
        return self._call.get_error() if self._call else ""
