"""A model that answers some rollouts in the policy's place. It is measured, and never trained."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from rftkit.records import Json, Turn
from rftkit.runtime.model.samples import Sample

# A provider's rate limit is far below what a local model server takes.
ROLLOUTS_AT_ONCE = 16

NotePause = Callable[[float], None]
"""Is told that a call is about to wait so many seconds for a rate limit."""


class OutsideModel(ABC):
    """Its turns hold no token ids. `name` is what its rollouts are stored as `answered_by`."""

    def __init__(self, name: str, rollouts_at_once: int = ROLLOUTS_AT_ONCE) -> None:
        self.name = name
        self.address: str | None = None
        """Where it is served, if the name does not say."""
        self.identity: list[object] = []
        """Whatever else its rollouts depend on."""
        self.route_confidence: float | None = None
        """For a cascade, the threshold that the agent is to route by."""
        self.complete_routed: Callable[[Json], Awaitable[bytes]] | None = None
        """For a cascade, what asks the small model, if that is not the policy."""
        self._places = asyncio.Semaphore(rollouts_at_once)
        self._limited_until = 0.0

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Room for one rollout. None is given while a call waits for the rate limit."""
        async with self._places:
            while (seconds := self._limited_until - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            yield

    def note_pause(self, seconds: float) -> None:
        self._limited_until = max(self._limited_until, time.monotonic() + seconds)

    @abstractmethod
    async def sample(self, request: Json, note_pause: NotePause) -> Sample:
        """Answer a call that the agent sent to the runtime, or raise `UpstreamFailure`."""

    def turns_of(self, record: Json) -> Iterable[Turn]:
        """The turns in a record of calls that the agent made to its own provider."""
        return ()
