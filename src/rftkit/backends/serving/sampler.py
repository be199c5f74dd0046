"""What the chat route asks of whatever draws the tokens."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class Rule(NamedTuple):
    """What binds the next tokens of a reply, in terms that a model server can be given.

    A `grammar` is in llguidance's Lark. It starts at the token at which the rule does.
    """

    grammar: str | None = None
    may_end: bool = True


class Matcher(Protocol):
    """Follows one reply. A mask of None allows every token, and `rule` gives the same masks."""

    @property
    def rule(self) -> Rule: ...

    def compute_bitmask(self) -> bytes | None: ...

    def consume_token(self, token: int, /) -> bool: ...

    def get_error(self) -> str: ...


@dataclass(frozen=True)
class Job:
    """One reply to draw. It ends at `max_tokens`, or as soon as `stops` says so of its tokens.

    A sampler that draws many tokens at once can save work by pausing at `end_tokens` and `pauses`,
    after which the reply may be over or under another rule. `key` names a stream of random numbers.
    """

    model: str
    prompt: list[int]
    temperature: float
    top_p: float
    max_tokens: int
    stops: Callable[[list[int]], bool]
    end_tokens: Collection[int]
    pauses: Collection[str] = ()
    matcher: Matcher | None = None
    top_logprobs: int = 0
    key: str | None = None
    seed: int | None = None


@dataclass
class Drawn:
    """A reply's tokens. `likeliest` has the logprobs of each one's rivals, if they were wanted."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    likeliest: list[dict[int, float]] = field(default_factory=list)


class SamplingFailed(Exception):
    """With the HTTP status that the caller is to get."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Sampler(Protocol):
    async def draw(self, job: Job) -> Drawn:
        """Raises `SamplingFailed`, or `BadRequest` for what it cannot honour."""
