"""The `embedded` kind."""

from pathlib import Path

from rftkit.backends.art_driver import ArtDriver
from rftkit.backends.embedded.backend import EmbeddedBackend
from rftkit.backends.protocol import Backend
from rftkit.backends.settings import BackendSettings, LearnerSettings


def create(
    model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> Backend:
    driver = ArtDriver(EmbeddedBackend(run_dir, settings, learner), model, learner, run_dir)
    driver.shows_tools = driver.restores_optimizer = True
    driver.always_kept = set()  # its KL reference is the base model or init_adapter
    return driver
