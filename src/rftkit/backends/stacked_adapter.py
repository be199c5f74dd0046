"""Checkpoints that 0.1.0 wrote when `model` was a PEFT adapter's folder.

It put its own adapter on a model that already had one. The first adapter's layers kept their rank,
took the run's scale and were trained, but the checkpoint's config names neither them nor their
rank. The chat template came from that folder, and is not in the checkpoint.
"""

import json
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from rftkit.backends.integrity import ADAPTER_FILES
from rftkit.errors import UsageError

logger = logging.getLogger(__name__)

_CONFIG, _WEIGHTS = ADAPTER_FILES
_TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json")


def is_stacked(target_modules: object) -> bool:
    """Its config names the insides of the first adapter's layers as targets."""
    names = target_modules if isinstance(target_modules, list | set) else ()
    return any(name.endswith("base_layer") for name in names)


def widest_rank(folder: Path) -> int:
    return max(shape[0] for key, shape in _shapes(folder).items() if ".lora_A." in key)


def check_first_adapter(folder: Path) -> None:
    """Refuses an adapter that changed more of the model than the run's checkpoints hold."""
    if not (folder / _WEIGHTS).is_file():
        return
    others = [key for key in _shapes(folder) if ".lora_" not in key or "embedding" in key]
    if others:
        raise UsageError(
            f"This run began under rftkit 0.1.0 from {folder}, which also holds {min(others)}. "
            "The run's checkpoints lack that. Merge that adapter into its base model with PEFT's "
            "merge_and_unload(), and start a new run with the result as `model`."
        )


def mend_copy(copy: Path, model: str, run_dir: Path) -> None:
    """Makes a copy of such a checkpoint a plain adapter of one rank. Any other stays as it is."""
    config = json.loads((copy / _CONFIG).read_bytes())
    if not is_stacked(config.get("target_modules")):
        return
    import numpy as np
    from safetensors.numpy import load_file, save_file

    rank, weights = widest_rank(copy), load_file(copy / _WEIGHTS)
    scale = config["lora_alpha"] / config["r"]
    alpha = round(scale * rank)
    for key, weight in weights.items():
        if ".lora_A." in key:
            weights[key] = np.pad(weight, [(0, rank - len(weight)), (0, 0)])
        else:
            padded = np.pad(weight, [(0, 0), (0, rank - weight.shape[1])])
            weights[key] = padded * (scale * rank / alpha)
    save_file(weights, copy / _WEIGHTS, {"format": "pt"})
    layers = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in weights}
    config |= {"r": rank, "lora_alpha": alpha, "target_modules": sorted(layers)}
    (copy / _CONFIG).write_text(json.dumps(config, indent=2))
    # The run did not record the config's folder, from which `model` is a path.
    _copy_template(model, [*run_dir.resolve().parents, run_dir, Path.cwd()], copy)


def _copy_template(model: str, roots: Iterable[Path], copy: Path) -> None:
    folders = (root / Path(model).expanduser() for root in roots)
    folder = next((each for each in folders if (each / _CONFIG).is_file()), None)
    if folder is None:
        logger.warning(
            "warning: Cannot find %s, which this run began from, so the base model's chat template "
            "is used. If that adapter has its own, run this from the config's folder.",
            model,
        )
        return
    check_first_adapter(folder)
    for name in _TEMPLATE_FILES:
        if (folder / name).is_file():
            shutil.copyfile(folder / name, copy / name)


def _shapes(folder: Path) -> dict[str, list[int]]:
    from safetensors import safe_open

    with safe_open(folder / _WEIGHTS, "numpy") as file:
        return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
