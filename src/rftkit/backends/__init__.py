"""Backends serve the policy and update it. Importing this package loads neither ART nor torch."""

from pathlib import Path
from typing import Any

from rftkit.backends.checkpoints import Checkpoints
from rftkit.backends.process import BackendProcess
from rftkit.backends.protocol import Backend, Serving, Update
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.errors import UsageError

__all__ = [
    "Backend",
    "BackendSettings",
    "Checkpoints",
    "LearnerSettings",
    "Serving",
    "Update",
    "create_backend",
]


def create_backend(
    model: str,
    settings: BackendSettings,
    learner: LearnerSettings,
    run_dir: Path,
    art_backend: Any = None,
) -> Backend:
    """The backend that the config names, or the user's own `art.Backend` object."""
    if art_backend is None:
        return BackendProcess(model, settings, learner, run_dir)
    if learner.init_adapter:
        raise UsageError(
            "train.init_adapter is for the embedded backend, and an art.Backend of your own would "
            "ignore it. Remove it, and give that backend its first weights in its own way."
        )
    from rftkit.backends.art_driver import ArtDriver

    return ArtDriver(art_backend, model, learner, run_dir)
