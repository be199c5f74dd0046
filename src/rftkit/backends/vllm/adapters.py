"""The checkpoints that a vLLM server has loaded for one run."""

import hashlib
import secrets
import shutil
import socket
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath

from rftkit.backends.checkpoints import Checkpoints
from rftkit.backends.integrity import digest_of
from rftkit.backends.vllm.client import Client

LINKS = ".vllm"


class Adapters:
    """Loads and unloads checkpoints, each under a name and path made from its weights' hash.

    vLLM's prefix cache goes by them, so a step that is trained again after a crash must not reuse
    either. And a server that looks in the wrong run folder finds nothing, never other weights.
    """

    def __init__(self, client: Client, run_dir: Path, server_run_dir: str | None) -> None:
        self._client, self._checkpoints = client, Checkpoints(run_dir)
        self._links = run_dir / LINKS
        self._server_path = PurePosixPath(server_run_dir or run_dir.resolve(), self._links.name)
        # Several runs may share one server.
        owner = f"{socket.gethostname()}:{run_dir.resolve()}"
        self._prefix = f"rftkit-{hashlib.sha256(owner.encode()).hexdigest()[:8]}-"
        self._names: dict[int, str] = {}

    async def serve(self, step: int) -> str:
        """The name that a checkpoint is served under, once it is."""
        if step not in self._names:
            folder = self._checkpoints.open(step)
            digest = digest_of(folder / "adapter_model.safetensors")
            name = f"{self._prefix}{digest[:12]}@{step}"
            await self._load(name, Path("..", *folder.parts[-2:]))
            self._names[step] = name
        return self._names[step]

    @asynccontextmanager
    async def probing(self, folder: Path) -> AsyncIterator[str]:
        """Serves an adapter, whose folder is among the links, for the length of the block."""
        name = f"{self._prefix}probe-{secrets.token_hex(6)}"
        await self._load(name, Path(folder.name))
        yield name
        await self._client.unload(name)

    async def _load(self, name: str, target: Path) -> None:
        self._checkpoints.ownership.check()
        self._links.mkdir(exist_ok=True)
        (self._links / name).unlink(missing_ok=True)
        (self._links / name).symlink_to(target)
        await self._client.load(name, str(self._server_path / name))

    async def keep_only(self, steps: Collection[int]) -> None:
        self._checkpoints.ownership.check()
        for step in set(self._names) - set(steps):
            await self._client.unload(self._names[step])
            (self._links / self._names.pop(step)).unlink(missing_ok=True)

    async def clear(self) -> None:
        """Unload all of this run's adapters, with those that a killed trainer left."""
        self._checkpoints.ownership.check()  # a new run in this folder's place has the same prefix
        for card in await self._client.models():
            if card["id"].startswith(self._prefix):
                await self._client.unload(card["id"])
        self._names.clear()
        shutil.rmtree(self._links, ignore_errors=True)
