"""Backends serve the policy and update it. Importing this package loads neither ART nor torch."""

from pathlib import Path
from typing import Any

from rftkit.backends.checkpoints import Checkpoints
from rftkit.backends.kinds import KINDS
from rftkit.backends.process import BackendProcess
from rftkit.backends.protocol import Backend, Capabilities, Serving, Update
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.errors import UsageError
from rftkit.keys import read_key

__all__ = [
    "Backend",
    "BackendSettings",
    "Capabilities",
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
    """The backend that the config names, or a driver for the user's `art_backend`."""
    if art_backend is not None:
        try:
            from rftkit.backends.art.custom_backend import driver_for
        except ModuleNotFoundError as error:
            install = KINDS["art-serverless"].install  # the lightest that reads a model's template
            raise UsageError(f"An art.Backend needs {error.name} here. Run: {install}") from None
        return driver_for(art_backend, model, settings, learner, run_dir)
    kind = KINDS[settings.kind]
    if learner.init_adapter and not kind.capabilities.keeps_adapters:
        raise UsageError(
            f"train.init_adapter is set, but the {settings.kind} backend cannot load an adapter "
            "from this machine. Remove it, or use another backend.kind."
        )
    if kind.key_variable and not read_key(kind.key_variable):
        raise UsageError(
            f"The {settings.kind} backend needs a key. Set {kind.key_variable} in the environment."
        )
    return BackendProcess(model, settings, learner, run_dir)
