"""Reads a PEFT LoRA adapter from disk, whatever its targets and rank."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from peft import LoraConfig, load_peft_weights
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from torch import Tensor

from rftkit.backends.stacked_adapter import is_stacked
from rftkit.errors import UsageError

_PREFIX, _A, _B = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
# What differs between the names of a text model alone and in a wrapper, old or new.
_NESTING = ("model", "language_model")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_VARIANTS = ("use_dora", "layer_replication", "alora_invocation_tokens", "arrow_config")


class Factors(NamedTuple):
    """One layer's adapter, which adds `scale * b @ a` to its weight."""

    a: Tensor
    b: Tensor
    scale: float


def keys_of(layer: str) -> tuple[str, str]:
    return f"{_PREFIX}{layer}{_A}", f"{_PREFIX}{layer}{_B}"


def unnested(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _NESTING)


def read_adapter(folder: Path, shapes: Mapping[str, tuple[int, int]]) -> dict[str, Factors]:
    """The factors by layer. `shapes` are the outputs and inputs of the adaptable layers."""
    try:
        config: Any = LoraConfig.from_pretrained(str(folder))
        weights = load_peft_weights(str(folder.absolute()), "cpu")
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"{folder} is not a readable PEFT adapter: {error}") from None
    if variant := next((name for name in _VARIANTS if getattr(config, name, None)), None):
        _refuse(folder, f"sets {variant}")
    if str(config.init_lora_weights).startswith(_CHANGE_THE_BASE):
        _refuse(folder, f"was made by {config.init_lora_weights}, which changes the base model")
    ours, found = {unnested(name): name for name in shapes}, {}
    for theirs in [key.removeprefix(_PREFIX).removesuffix(_A) for key in weights if _A in key]:
        if not weights.keys() >= set(keys_of(theirs)):
            continue
        a, b = (weights.pop(key) for key in keys_of(theirs))
        if (name := ours.get(unnested(theirs))) and shapes[name] == (len(b), a.shape[1]):
            alpha = config.alpha_pattern.get(
                get_pattern_key(config.alpha_pattern, theirs), config.lora_alpha
            )
            rank = config.r if is_stacked(config.target_modules) else len(a)
            found[name] = Factors(a, b, alpha / (rank**0.5 if config.use_rslora else rank))
        elif name:
            raise UsageError(
                f"The adapter in {folder} does not fit this model: its {theirs} has another size. "
                f"It was made for {config.base_model_name_or_path}."
            )
        elif b.any():  # One that was never trained, as on a vision tower, changes nothing.
            _refuse(folder, f"trains {theirs}, which rftkit does not adapt in this model")
    if weights:
        _refuse(folder, f"also holds {min(weights).removeprefix(_PREFIX)}")
    return found


def _refuse(folder: Path, reason: str) -> NoReturn:
    raise UsageError(
        f"The adapter in {folder} {reason}. Merge it into its base model with PEFT's "
        "merge_and_unload(), save that with its tokenizer, and name the folder as `model`."
    )
