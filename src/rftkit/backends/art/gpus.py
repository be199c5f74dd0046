"""The checks and the vLLM settings that `art-local` and `art-megatron` share."""

from importlib.util import find_spec
from typing import Any

import torch

from rftkit.backends.kinds import KINDS
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.errors import UsageError

_RESERVED_ENGINE_ARGS = {
    "model": "model",
    "served_model_name": "model",
    "max_model_len": "backend.max_context",
    "max_lora_rank": "train.lora_rank",
    "enable_lora": "backend.kind",
    "enable_sleep_mode": "backend.inference_gpus",
}


def require(settings: BackendSettings, package: str) -> None:
    """Report missing GPUs and a missing `package` together, so that nobody installs in vain."""
    # Counting does not start CUDA, so ART can still choose the trainer's GPUs afterwards.
    count, problems = torch.cuda.device_count(), []
    wanted = max([*(settings.trainer_gpus or ()), *(settings.inference_gpus or ())], default=0)
    if not count:
        problems.append(
            "needs an NVIDIA GPU, and torch sees none. Check `nvidia-smi` and "
            'CUDA_VISIBLE_DEVICES, or set backend.kind to "embedded" or "art-serverless".'
        )
    elif wanted >= count:
        problems.append(
            f"is to use GPU {wanted}, but torch sees {count}, counted from 0. "
            "Change backend.trainer_gpus and backend.inference_gpus."
        )
    if not find_spec(package):
        problems.append(f"needs {package}. Run: {KINDS[settings.kind].install}")
    if problems:
        raise UsageError(f"The {settings.kind} backend " + " It also ".join(problems))


def model_config(settings: BackendSettings, learner: LearnerSettings, window: int | None) -> Any:
    """An `art.dev.InternalModelConfig` for these settings and a context of `window` tokens."""
    for key in sorted(_RESERVED_ENGINE_ARGS.keys() & settings.engine_args):
        raise UsageError(
            f"backend.engine_args.{key} follows from {_RESERVED_ENGINE_ARGS[key]}. Remove it."
        )
    engine: dict[str, Any] = {"max_lora_rank": learner.vllm_rank}
    config: dict[str, Any] = {"engine_args": engine, "init_args": {}}
    if window:
        engine["max_model_len"] = config["init_args"]["max_seq_length"] = window
    if settings.trainer_gpus and settings.inference_gpus:
        config["trainer_gpu_ids"] = settings.trainer_gpus
        config["inference_gpu_ids"] = settings.inference_gpus
        engine["tensor_parallel_size"] = len(settings.inference_gpus)
    engine.update(settings.engine_args)
    return config
