"""Which transformers class a model is, and which of its layers training adapts."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.pytorch_utils import Conv1D

# Mamba's mixer reads these weights directly, so an adapter on them would be skipped.
_UNADAPTABLE = ("mixer.out_proj", "mixer.dt_proj", "mamba.out_proj", "mamba.dt_proj")
# Less is routers and convolutions, which nobody adapts.
_NOTABLE_SHARE = 0.01


def is_multimodal(config: Any) -> bool:
    is_wrapper = config.get_text_config() is not config
    return is_wrapper and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: Any) -> Any:
    """The loader of the class that was published, so that an adapter's names fit the checkpoint."""
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def without_weights(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    with torch.device("meta"):
        return auto_class(config).from_config(config, dtype=dtype)


def text_body(model: Any) -> Any:
    """The text model without its head."""
    return model.get_decoder() if is_multimodal(model.config) else model.base_model


def target_modules(model: Any) -> dict[str, Any]:
    """The layers that get an adapter, by name: the text model's linear ones, but for the head."""
    inside = set((text_body(model) if is_multimodal(model.config) else model).modules())
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, Conv1D)
        and module in inside
        and module is not model.get_output_embeddings()
        and not name.endswith(_UNADAPTABLE)
    }


def shapes_of(layers: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Each layer's outputs and inputs."""
    return {
        name: (layer.nf, layer.nx) if isinstance(layer, Conv1D) else layer.weight.shape
        for name, layer in layers.items()
    }


def describe_targets(model: Any) -> str:
    """Which layers are adapted, and which large ones are not, for a model with no adapter yet."""
    targets, body = target_modules(model), text_body(model)
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in targets)
    passed = {*targets.values(), *(m for m in body.modules() if isinstance(m, nn.Embedding))}
    frozen: Counter[str] = Counter()
    for name, module in body.named_modules():
        if module not in passed:
            weights = module.parameters(recurse=False)
            frozen[name.rpartition(".")[2]] += sum(w.numel() for w in weights if w.dim() > 1)
    total = sum(weight.numel() for weight in body.parameters())
    left = [
        f"{name} ({size / total:.0%} of the text model's weights)"
        for name, size in frozen.most_common()
        if size >= _NOTABLE_SHARE * total
    ]
    left += ["all outside the text model"] * is_multimodal(model.config)
    adapted = f"{len(targets)} layers ({', '.join(kinds)})."
    return f"{adapted} Not adapted: {', '.join(left)}." if left else adapted
