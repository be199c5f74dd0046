"""The embedded backend as a learner alone, for turns that vLLM sampled."""

from pathlib import Path
from typing import Any

from rftkit.backends.embedded.backend import EmbeddedBackend
from rftkit.backends.embedded.model.devices import release_memory
from rftkit.backends.vllm.proof import Proof
from rftkit.chat.templates import chat_template_for
from rftkit.errors import UsageError


class LearnerOnly(EmbeddedBackend):
    """The embedded backend without its server."""

    def render_as_vllm_did(self, has_own_parser: bool) -> None:
        """For a run that is `LEFT_TO_THE_SERVER`, whose template got the tools in any format."""
        assert self.template is not None
        if not (self.template.format.in_prompt and self.template.shows_tools()):
            return
        known = chat_template_for(self.template.tokenizer).format
        if known.in_prompt and has_own_parser:
            raise UsageError(
                "Your own vLLM parser read this run's calls, in a format that rftkit does not "
                "know. Finish the run with the release that began it, or start a new one with its "
                "weights as train.init_adapter."
            )
        self.template = self.template.but(family=known.family, in_prompt=False)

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
