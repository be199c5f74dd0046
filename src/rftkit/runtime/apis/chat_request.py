"""What every API's request becomes."""

from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec

from rftkit.records import Json

Positive = Annotated[int, msgspec.Meta(ge=1)]
Content = str | list[Json] | None


class Effort(NamedTuple):
    """How much a call asks the model to think. None leaves it to the model.

    `fields` say the same as the agent did, for a provider's model in the policy's place.
    """

    thinks: bool | None = None
    level: str | None = None
    fields: Json = {}  # noqa: RUF012


@dataclass(slots=True)
class ChatRequest:
    """An agent's model call, in the terms of Chat Completions.

    `options` go to the model server as they are. With `truncate`, the oldest messages are dropped
    from a prompt that does not fit. Only Responses sets these three: `previous_id` names the
    reply that the call continues, `store` lets a later call continue this one, and the first
    `instructions` messages hold for this call alone.
    """

    model: str
    stream: bool
    chat_template_kwargs: Json
    messages: list[Json]
    options: Json
    max_tokens: int | None
    effort: Effort
    stream_usage: bool = False
    truncate: bool = False
    previous_id: str | None = None
    store: bool = False
    instructions: int = 0
    settings: Json = field(default_factory=dict)
    """The agent's own limit and sampling values, for an outside model."""

    @property
    def conversation(self) -> list[Json] | None:
        """The messages that a later call inherits, or None if none may continue this one."""
        return self.messages[self.instructions :] if self.store else None

    def continue_from(self, earlier: list[Json]) -> None:
        self.messages[self.instructions : self.instructions] = earlier


class FunctionCall(msgspec.Struct):
    name: str | None = None
    arguments: object = None
