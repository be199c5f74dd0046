"""A worker process on Ray."""

import asyncio
import os
from pathlib import Path
from typing import Any

from .agent import Agent, Execution
from .loading import LoadError, load_handler
from .threads import in_thread


class Actor:
    def __init__(self, endpoint: str, whole_results: bool) -> None:
        self._whole_results = whole_results
        os.environ["RFTKIT_MANAGED_BY"] = endpoint
        self._running: dict[str, tuple[Execution, asyncio.Event]] = {}

    async def load(self, target: str) -> str | None:
        """Load the agent from the shipped folder, or say why that failed."""
        try:
            self._agent = Agent(await in_thread(load_handler, target, Path.cwd()))
        except LoadError as error:
            return str(error)
        return None

    async def call(self, key: str, payload: dict[str, Any]) -> str:
        call, reply = self._agent.begin(payload, lambda: self._running.pop(key)[1].set())
        self._running[key] = call, asyncio.Event()
        return (await reply).encode(self._whole_results)

    async def stop(self, key: str) -> None:
        if key in self._running:
            call, ended = self._running[key]
            call.cancel()
            await ended.wait()
