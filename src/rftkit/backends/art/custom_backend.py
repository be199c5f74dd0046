"""An `art.Backend` object that the user passes to `train`. It runs in the user's process."""

from pathlib import Path
from typing import Any

import art

from rftkit.backends.art.serverless import ServerlessDriver
from rftkit.backends.art_contracts import HasOurLearner
from rftkit.backends.art_driver import ArtDriver
from rftkit.backends.protocol import Backend
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.errors import UsageError

_REQUIRED_METHODS = (
    "register",
    "train",
    "close",
    "_get_step",
    "_model_inference_name",
    "_prepare_backend_for_training",
    "_delete_checkpoint_files",
)


def driver_for(
    backend: Any, model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> Backend:
    """Wrap `backend`, refusing any setting that it would ignore."""
    if learner.init_adapter:
        raise UsageError(
            "train.init_adapter is set, and an art.Backend of your own would ignore it. "
            "Remove it, and give that backend its first weights in its own way."
        )
    if isinstance(backend, type):
        raise UsageError(f"`backend` is the class {backend.__name__}. Pass an object of it.")
    if missing := [
        name for name in _REQUIRED_METHODS if not callable(getattr(backend, name, None))
    ]:
        raise UsageError(
            f"`backend` must be an art.Backend, but this {type(backend).__name__} has no "
            f"{', '.join(missing)}. To choose one by name, set backend.kind in the config."
        )
    # An object that was made from this very table does honour it.
    if settings.changed and getattr(backend, "_settings", None) != settings:
        raise UsageError(
            f"backend.{settings.changed[0]} is set, and an art.Backend of your own would ignore "
            "it. Remove the [backend] table, and configure the object instead."
        )
    if isinstance(backend, art.ServerlessBackend):
        return ServerlessDriver(backend, model, settings.timeout, learner, run_dir)
    driver: ArtDriver
    if isinstance(backend, HasOurLearner):
        from rftkit.backends.embedded.driver import EmbeddedDriver  # It imports torch.

        driver = EmbeddedDriver(backend, model, learner, run_dir)  # type: ignore[arg-type]
    else:
        driver = ArtDriver(backend, model, learner, run_dir)
    if learner.kl_penalty:
        driver.always_kept = {0}  # which may be its KL reference
    return driver
