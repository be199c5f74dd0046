"""Writes a checkpoint's weights under the names that the base model was published with."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.utils.hub import cached_file

from rftkit.backends.embedded.model.architecture import shapes_of, target_modules, without_weights
from rftkit.backends.embedded.model.peft_adapters import Factors, keys_of, read_adapter, unnested
from rftkit.backends.integrity import ADAPTER_FILES
from rftkit.errors import RunError
from rftkit.export.base_files import update_json

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_HALF = (torch.float16, torch.bfloat16)


def save_adapter(adapter: Path, config: Any, folder: Path) -> None:
    """Copy it. 0.1.0 named the layers of some multimodal models as if they had no wrapper."""
    for name in ADAPTER_FILES:
        shutil.copyfile(adapter / name, folder / name)
    layers = target_modules(without_weights(config))
    names = {unnested(key): key for layer in layers for key in keys_of(layer)}
    weights = load_file(adapter / ADAPTER_FILES[1])
    if not weights.keys() <= set(names.values()):
        renamed = {names[unnested(k)]: w for k, w in weights.items() if unnested(k) in names}
        _save(renamed, folder / ADAPTER_FILES[1])
        update_json(folder / ADAPTER_FILES[0], {"target_modules": list(layers)})


def save_merged(adapter: Path, base: str, config: Any, dtype: torch.dtype, folder: Path) -> None:
    """Add the adapter into the base model's files, one at a time, and keep all else in them."""
    model = without_weights(config)
    layers, names = target_modules(model), model.state_dict()
    waiting = read_adapter(adapter, shapes_of(layers))
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    index, files = _weight_files(base)
    # A 16-bit model keeps a few tensors in float32 because they need it.
    converted = _HALF if config.dtype in _HALF and dtype in _HALF else (*_HALF, torch.float32)
    size = 0
    for file in files:
        weights = load_state_dict(str(cached_file(base, file)))
        for key, weight in weights.items():
            loaded_as, _ = rename_source_key(key, renamings, [], model.base_model_prefix, names)
            layer, _, kind = loaded_as.rpartition(".")
            if kind == "weight" and layer in waiting and weight.dtype in (*_HALF, torch.float32):
                weights[key] = _merged(weight, waiting.pop(layer), layers[layer]).to(dtype)
            elif weight.dtype in converted:
                weights[key] = weight.to(dtype)
            size += weights[key].nbytes
        _save(weights, folder / file)
    if waiting:
        raise RunError(
            f"The files of {base} hold {min(waiting)} quantised or fused with another layer, so "
            "the adapter cannot be added in. Export with --format adapter, or start from a copy of "
            "the model that is not quantised."
        )
    if index:
        shutil.copyfile(index, folder / index.name)
        metadata = json.loads(index.read_bytes()).get("metadata") or {}
        update_json(folder / index.name, {"metadata": metadata | {"total_size": size}})


def _weight_files(base: str) -> tuple[Path | None, list[str]]:
    """The index if there is one, and the files that transformers would load."""
    for name in _WEIGHT_FILES:
        if _find(base, name):
            return None, [name]
        if index := _find(base, f"{name}.index.json"):
            shards = json.loads(index.read_bytes())["weight_map"].values()
            return index, sorted({Path(shard).name for shard in shards})
    raise RunError(f"{base} has no weights. It must be as it was in training.")


def _find(base: str, name: str) -> Path | None:
    found = cached_file(base, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _merged(weight: Tensor, factors: Factors, layer: Any) -> Tensor:
    """The sum in float32, whatever is saved, so that it is rounded once at most."""
    change = factors.b.float() @ factors.a.float() * factors.scale
    return (weight.float() + (change.T if isinstance(layer, Conv1D) else change)).contiguous()


def _save(weights: dict[str, Tensor], path: Path) -> None:
    if path.suffix == ".bin":
        torch.save(weights, path)
        return
    try:
        save_file(weights, path, {"format": "pt"})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
