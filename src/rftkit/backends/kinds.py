"""What is known of each `backend.kind` without importing it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rftkit.backends.environment import TUNING
from rftkit.backends.protocol import Capabilities

_LEARNER_KEYS = {"device", "dtype", "threads", "memory_gb", "max_context"}
_GPU_KEYS = {"trainer_gpus", "inference_gpus", "max_context", "engine_args"}
_CUDA_TORCH = "--extra-index-url https://download.pytorch.org/whl/cu128"
_QUIET = {"TOKENIZERS_PARALLELISM": "false", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
_EMBEDDED_LEARNER = Capabilities(
    serves_while_training=True,
    restores_optimizer=True,
    scores_as_sampled=True,
    keeps_adapters=True,
    is_steerable=True,
)
_ART_ON_GPUS = Capabilities(
    serves_while_training=True, restores_optimizer=True, keeps_adapters=True
)


@dataclass(frozen=True)
class BackendKind:
    """One value of `backend.kind`: where its code is, what it needs and what it can do."""

    module: str
    """Has `create(model, settings, learner, run_dir)`, which gives a `Backend`."""

    install: str
    keys: set[str]
    """The keys of `[backend]` that it honours."""

    capabilities: Capabilities
    checkpoints: str
    """The format of its checkpoints. A run can resume under any kind that has the same."""

    key_variable: str | None = None
    needs_closing: bool = True
    environment: Mapping[str, str] = field(default_factory=lambda: _QUIET)


KINDS = {
    "embedded": BackendKind(
        "rftkit.backends.embedded.driver",
        "pip install 'rftkit[train]'",
        _LEARNER_KEYS,
        _EMBEDDED_LEARNER,
        checkpoints="embedded",
        needs_closing=False,  # it holds nothing but checkpoints, which are either whole or absent
        environment=TUNING,
    ),
    "vllm": BackendKind(
        "rftkit.backends.vllm",
        "pip install 'rftkit[train]'",
        _LEARNER_KEYS | {"url", "command", "server_run_dir", "timeout"},
        _EMBEDDED_LEARNER,
        checkpoints="embedded",
        environment=TUNING,
    ),
    "art-local": BackendKind(
        "rftkit.backends.art.local",
        f"pip install 'rftkit[art-local]' {_CUDA_TORCH}",
        _GPU_KEYS | {"load_in_4bit"},
        _ART_ON_GPUS,
        checkpoints="art-local",
    ),
    "art-megatron": BackendKind(
        "rftkit.backends.art.megatron",
        f"pip install 'rftkit[art-megatron]' {_CUDA_TORCH}",
        _GPU_KEYS | {"topology", "cluster"},
        _ART_ON_GPUS,
        checkpoints="art-megatron",
    ),
    "art-serverless": BackendKind(
        "rftkit.backends.art.serverless",
        "pip install 'rftkit[art-serverless]'",
        {"url", "timeout"},
        Capabilities(serves_while_training=True),
        checkpoints="art-serverless",
        key_variable="WANDB_API_KEY",
        # ART's progress bar would be drawn across ours.
        environment={**_QUIET, "TQDM_DISABLE": "1"},
    ),
    "tinker": BackendKind(
        "rftkit.backends.tinker",
        "pip install 'rftkit[tinker]'",
        {"url", "timeout"},
        Capabilities(
            serves_while_training=True,
            restores_optimizer=True,
            trains_supervised=False,
        ),
        checkpoints="tinker",
        key_variable="TINKER_API_KEY",
    ),
}
