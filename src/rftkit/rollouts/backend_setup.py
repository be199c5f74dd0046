"""Creates the backend that a config names, and checks the config against what it can do."""

from pathlib import Path
from typing import Any

from rftkit.backends import Backend, Capabilities, LearnerSettings, create_backend
from rftkit.config.schema import Config
from rftkit.errors import UsageError


def backend_for(config: Config, run_dir: Path, art_backend: Any = None) -> Backend:
    adapter = config.path(config.train.init_adapter)
    learner = config.train.model_dump(include=set(LearnerSettings.model_fields))
    settings = LearnerSettings.model_validate(learner | {"init_adapter": adapter and str(adapter)})
    return create_backend(config.model_source, config.backend, settings, run_dir, art_backend)


def require_overlap(config: Config, backend: Backend) -> None:
    if config.train.max_staleness and not backend.capabilities.serves_while_training:
        shared = not config.backend.capabilities.serves_while_training
        apart = ", or set backend.trainer_gpus and backend.inference_gpus" if shared else ""
        raise UsageError(
            f"train.max_staleness is {config.train.max_staleness}, but this backend does not say "
            f"that it can serve while it trains. Set it to 0{apart}."
        )


def require_supervised(config: Config, backend: Backend) -> None:
    if config.warm_start and not backend.capabilities.trains_supervised:
        is_split = config.backend.kind == "art-local"
        shared = ", or remove backend.trainer_gpus and backend.inference_gpus" * is_split
        raise UsageError(
            "[warm_start] is set, but this backend does no supervised training. Use another "
            f"backend.kind{shared}."
        )


def sampling_warnings(config: Config, capabilities: Capabilities) -> list[str]:
    """A warning for each sampling value that the backend's learner may not take into account."""
    if capabilities.scores_as_sampled:
        return []
    return [
        f"sampling.{key} is {value:g}, but this backend may score tokens as if it were 1, which "
        "biases the update. Set it to 1."
        for key, value in config.sampling.model_dump(include={"temperature", "top_p"}).items()
        if value != 1
    ]
