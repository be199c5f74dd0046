"""The `art-local` kind: ART's `LocalBackend`, in which vLLM samples and Unsloth trains."""

import math
import os
import shutil
from functools import partial
from pathlib import Path

from art.dev.validate import validate_dedicated_config
from art.local import LocalBackend

from rftkit.backends.art_kinds import gpus
from rftkit.backends.art_kinds.on_disk import OnDiskDriver, art_folder
from rftkit.backends.protocol import Backend, Serving
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.errors import UsageError

_OPTIMIZER_FILE = "optimizer.pt"
# ART refuses rows that are not a multiple of this, but only when it comes to train on them.
_ROW_UNIT = 1024


def create(
    model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> Backend:
    gpus.require(settings, "unsloth")
    config = gpus.model_config(settings, learner, settings.max_context)
    if settings.max_context:
        rows = math.ceil(settings.max_context / _ROW_UNIT) * _ROW_UNIT
        config["init_args"]["max_seq_length"] = rows
    # ART's defaults train a 4-bit model, which is not the one that samples, with an 8-bit Adam.
    config["init_args"]["load_in_4bit"] = settings.load_in_4bit
    config["init_args"]["use_exact_model_name"] = True
    config["trainer_args"] = {"optim": "adamw_torch"}
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        # ART overwrites this variable with the ids, and would reach GPUs that are not ours.
        for key in {"trainer_gpu_ids", "inference_gpu_ids"} & config.keys():
            config[key] = [visible.split(",")[index].strip() for index in config[key]]
    try:
        validate_dedicated_config(config)
    except ValueError as error:
        raise UsageError(f"ART refuses the [backend] table: {error}.") from None
    # This is a process of its own already, and our update must reach the model service.
    backend = LocalBackend(in_process=True, path=str(art_folder(run_dir)))
    return LocalDriver(backend, model, learner, run_dir, config)


class LocalDriver(OnDiskDriver):
    """ART's folder is only a working copy, which each start makes anew from our checkpoints."""

    async def start(self) -> Serving:
        shutil.rmtree(self._folder, ignore_errors=True)
        self.always_kept = set()
        if steps := self._checkpoints.steps():
            for step in steps:
                self._hand_over(self._checkpoints.open(step), self._art_checkpoint(step))
            if (saved := self._checkpoints.path(steps[-1]) / _OPTIMIZER_FILE).is_file():
                shutil.copy(saved, self._folder)
        self._take_one_step_a_batch()
        serving = await super().start()
        # Without an adapter to compare with, ART's KL reference is the base model.
        if self._learner.init_adapter and self._learner.kl_penalty:
            self._hand_over(Path(self._learner.init_adapter), self._folder / "reference")
            self._keywords["kl_ref_adapter_path"] = str(self._folder / "reference")
        return serving

    def _take_one_step_a_batch(self) -> None:
        from art.unsloth import service

        from rftkit.backends.art_kinds.one_step import one_step

        update = partial(one_step, self._folder / _OPTIMIZER_FILE)
        service.run_unsloth_rl_training = update  # type: ignore[attr-defined]

    def _files(self) -> list[Path]:
        return [*super()._files(), *self._folder.glob(_OPTIMIZER_FILE)]
