"""A worker process on Ray."""

import asyncio
import os
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from .calls import Calls
from .loading import LoadError, load_handler
from .threads import in_thread


class Actor:
    def __init__(self, endpoint: str) -> None:
        os.environ["RFTKIT_MANAGED_BY"] = endpoint
        self._endings: dict[str, Future[None]] = {}

    async def load(self, target: str) -> str | None:
        """Load the agent from the shipped folder, or say why that failed."""
        try:
            self._calls = Calls(await in_thread(load_handler, target, Path.cwd()))
        except LoadError as error:
            return str(error)
        return None

    async def call(self, key: str, payload: dict[str, Any]) -> str:
        reply: Future[str] = Future()
        self._endings[key] = Future()
        self._calls.begin(key, payload, reply.set_result, partial(self._end, key))
        return await asyncio.wrap_future(reply)

    async def stop(self, key: str) -> None:
        if ending := self._endings.get(key):
            self._calls.cancel(key)
            await asyncio.wrap_future(ending)

    def _end(self, key: str) -> None:
        self._endings.pop(key).set_result(None)
