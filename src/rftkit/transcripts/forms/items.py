"""What a form finds in a row."""

from dataclasses import dataclass, field
from typing import Any

from rftkit.records import Json


@dataclass(frozen=True, slots=True)
class Conversation:
    """A row of a data set, with its `messages`. All its replies are meant to be learned."""

    row: Json


@dataclass(frozen=True, slots=True)
class ExportedRollout:
    """A row of `rftkit export`."""

    row: Json


@dataclass(frozen=True, slots=True)
class Inner:
    """A row that another only wraps, as a page of an API's results does."""

    row: Any


@dataclass(frozen=True, slots=True)
class Beside:
    """Stands for a body that is in a file of its own, at this `path` from the log's folder."""

    path: str


@dataclass(frozen=True, slots=True)
class LoggedCall:
    """A logged model call. Only its reply is learned, and not those in its history.

    `request` and `response` are in any API's or framework's form. `settings` are fields of the
    request that were logged apart. `served`, `ending` and `usage` count where the response does not
    say. A call that `is_loose` has no trace that holds its whole conversation. One with a `problem`
    cannot be read, for that reason.
    """

    request: Any
    response: Any
    id: str = ""
    trace: str = ""
    parent: str = ""
    session: str = ""
    started: float | None = None
    ended: float | None = None
    settings: Json = field(default_factory=dict)
    served: str = ""
    ending: str | None = None
    usage: Any = None
    reward: Any = None
    is_loose: bool = False
    problem: str = ""


@dataclass(frozen=True, slots=True)
class LoggedScore:
    """A rating of the trace, call or session with the id `target`, or of a `part` of that."""

    target: str
    name: str
    value: Any
    time: float | None = None
    part: str = ""


@dataclass(frozen=True, slots=True)
class Alias:
    """A score whose target is `id`, such as a span or a session, is a score of this `trace`."""

    id: str
    trace: str


@dataclass(frozen=True, slots=True)
class Half:
    """A batch's request, or its response, which are in different files and share an `id`."""

    id: str
    is_request: bool
    body: Any


@dataclass(frozen=True, slots=True)
class FailedTrace:
    """The agent's run in this trace ended in an error."""

    trace: str


@dataclass(frozen=True, slots=True)
class Tools:
    """The tools of an agent in this trace, which some frameworks log only once.

    With no `trace`, they are those of every logged call that has none of its own.
    """

    trace: str | None
    tools: list[Any]


@dataclass(frozen=True, slots=True)
class Passed:
    """Something that holds no reply. `what` follows a count, as in "model calls that failed"."""

    what: str


@dataclass(frozen=True, slots=True)
class Unread:
    """The `names` of a row's fields that are not read."""

    names: list[str]


Item = (
    Conversation
    | ExportedRollout
    | Inner
    | LoggedCall
    | LoggedScore
    | Alias
    | Half
    | FailedTrace
    | Tools
    | Passed
    | Unread
)

FAILED_CALL = Passed("model calls that failed")
OTHER_SPAN = Passed("spans that are not model calls")
OTHER_CALL = Passed("calls that are not chats, such as embeddings")
