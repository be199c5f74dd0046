"""The embedded backend as a learner alone, for turns that vLLM sampled."""

from pathlib import Path
from typing import Any

from rftkit.backends.embedded.backend import EmbeddedBackend
from rftkit.backends.embedded.model.devices import release_memory
from rftkit.backends.vllm.proof import Proof


class LearnerOnly(EmbeddedBackend):
    """The embedded backend without its server."""

    async def proof(self, folder: Path) -> Proof:
        return await self._call(Proof, self._model, folder)

    async def unload(self) -> None:
        """Free the device. `load` goes on from the newest checkpoint, as a resumed run does."""
        del self._model, self._learner
        await self._call(release_memory)

    async def _delete_checkpoint_files(self, model: Any, steps_to_keep: list[int]) -> None:
        if hasattr(self, "_learner"):
            await super()._delete_checkpoint_files(model, steps_to_keep)
        else:
            await self._call(self._checkpoints.keep_only, steps_to_keep)

    async def _prepare_backend_for_training(self, model: Any, config: object) -> tuple[str, str]:
        return "", ""
