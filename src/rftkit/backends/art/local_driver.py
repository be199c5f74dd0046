"""Drives ART's `LocalBackend`, with one optimiser step for each batch."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from art.dev.validate import validate_dedicated_config
from art.local import LocalBackend

from rftkit.backends.art.on_disk import OnDiskDriver, art_folder
from rftkit.backends.art.patching import replace
from rftkit.backends.protocol import Serving
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.chat.formats import AUTO
from rftkit.errors import UsageError

_OPTIMIZER_FILE = "optimizer.pt"


class LocalDriver(OnDiskDriver):
    """Resumes from our checkpoints, from which each start rebuilds ART's folder."""

    def __init__(
        self,
        model: str,
        settings: BackendSettings,
        learner: LearnerSettings,
        run_dir: Path,
        config: Any,
    ) -> None:
        try:
            validate_dedicated_config(config)
        except ValueError as error:
            raise UsageError(f"ART refuses the [backend] table: {error}.") from None
        # This is a process of its own already, and our update must reach the model service.
        backend = LocalBackend(in_process=True, path=str(art_folder(run_dir)))
        super().__init__(backend, model, settings, learner, run_dir, config)

    async def start(self, chat_format: str = AUTO) -> Serving:
        shutil.rmtree(self._folder, ignore_errors=True)
        if steps := self._checkpoints.steps():
            for step in steps:
                self._copy_adapter(self._checkpoints.open(step), self._art_checkpoint(step))
            if (saved := self._checkpoints.path(steps[-1]) / _OPTIMIZER_FILE).is_file():
                shutil.copy(saved, self._folder)
        self._patch_art()
        serving = await super().start(chat_format)
        # Without an adapter to compare with, ART's KL reference is the base model.
        if self._learner.init_adapter and self._learner.kl_penalty:
            self._copy_adapter(Path(self._learner.init_adapter), self._folder / "reference")
            self._keywords["kl_ref_adapter_path"] = str(self._folder / "reference")
        return serving

    def _patch_art(self) -> None:
        from art.unsloth import service, train

        from rftkit.backends.art.grad_accumulation import logprobs_recomputed, train_on_batch

        update = partial(train_on_batch, self._folder / _OPTIMIZER_FILE)
        replace(service, "run_unsloth_rl_training", update)
        replace(train, "_calculate_logprobs", logprobs_recomputed)

    def _files(self) -> list[Path]:
        return [*super()._files(), *self._folder.glob(_OPTIMIZER_FILE)]
