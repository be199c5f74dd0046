"""Gradient accumulation over a whole batch, in place of the loop in ART's Unsloth service.

That loop steps once for each sequence. It cannot be configured out of it: the loop waits for the
trainer's log line after every sequence, and with gradient accumulation that line never comes.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

import art
import torch
from art.metrics_taxonomy import TRAIN_GRADIENT_STEPS_KEY
from art.preprocessing.inputs import create_train_inputs
from art.preprocessing.pack import DiskPackedTensors, packed_tensors_from_dir
from art.unsloth.train import _reset_optimizer_if_mode_changed, get_compute_loss_fn
from torch.utils.checkpoint import checkpoint

from rftkit.errors import RunError

# ART pads every row to a multiple of 2,048 tokens. They are cut back to a multiple of this.
_CHUNK = 128


async def train_on_batch(
    optimizer_file: Path,
    context: Any,
    disk_packed_tensors: DiskPackedTensors,
    config: art.TrainConfig,
    _config: art.dev.TrainConfig,
    verbose: bool = False,
) -> AsyncIterator[dict[str, float]]:
    """Take one optimiser step. The arguments after the first are those of the loop it replaces."""
    trainer, optimizer = context.trainer, context.trainer.optimizer
    _reset_optimizer_if_mode_changed(context, "rl")
    optimizer.param_groups[0]["weight_decay"] = trainer.args.weight_decay  # a warm start zeroes it
    if not optimizer.state and optimizer_file.is_file():
        optimizer.load_state_dict(torch.load(optimizer_file, map_location="cpu", weights_only=True))
    optimizer.zero_grad()
    try:
        packed = packed_tensors_from_dir(**disk_packed_tensors)
        # This event loop also answers the rollouts that overlap the update.
        metrics = await asyncio.to_thread(_accumulate, context, packed, config, _config)
    except torch.OutOfMemoryError:
        raise RunError(
            "The update ran out of GPU memory. Lower backend.max_context or sampling.max_tokens, "
            "or set backend.load_in_4bit."
        ) from None
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    norm = torch.nn.utils.clip_grad_norm_(weights, trainer.args.max_grad_norm)
    if not norm.isfinite():
        raise RunError(
            "The gradient is not finite, so the weights were left alone. Lower "
            "train.learning_rate, and check that the GPU supports bfloat16."
        )
    optimizer.step()
    optimizer.zero_grad()
    torch.save(optimizer.state_dict(), optimizer_file)
    yield {**metrics, "loss/grad_norm": norm.item(), TRAIN_GRADIENT_STEPS_KEY: 1.0}


def _accumulate(
    context: Any, packed: Any, config: art.TrainConfig, options: art.dev.TrainConfig
) -> dict[str, float]:
    """Backpropagate each row, weighted by its share of the tokens: ART's loss is a row's mean."""
    trainer, model = context.trainer, context.peft_model
    compute_loss = get_compute_loss_fn(trainer)  # which also sets the learning rate
    counts = packed["assistant_mask"][:, 1:].sum(1)
    options = {**options, "logprob_calculation_chunk_size": _CHUNK}
    metrics: dict[str, float] = defaultdict(float)
    for row, share in enumerate((counts / counts.sum()).tolist()):
        width = math.ceil(int((packed["group_ids"][row] != -1).sum()) / _CHUNK) * _CHUNK
        inputs = {
            name: value[:, :width] if isinstance(value, torch.Tensor) else value
            for name, value in create_train_inputs(packed, row, config, options, False).items()
        }
        model.train()  # loading the KL reference switches this off
        trainer._metrics = {"train": defaultdict(list)}
        (compute_loss(model, inputs) * share).backward()
        for name, (value,) in trainer._metrics["train"].items():
            metrics[name] += value * share
    return metrics


def logprobs_recomputed(
    head: torch.Tensor, states: torch.Tensor, tokens: torch.Tensor, chunk_size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's logprob and entropy, in place of ART's `_calculate_logprobs`.

    That keeps every token's whole distribution for the backward pass, 0.6 MB at Qwen's vocabulary.
    """
    head = head.to(states.dtype)

    def scored(some: torch.Tensor, chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = (some @ head).float().log_softmax(-1)
        entropy = torch.special.entr(logprobs.detach().exp()).sum(-1)
        return logprobs.gather(-1, chosen[..., None])[..., 0], entropy

    chunks = zip(states.split(chunk_size, 1), tokens.split(chunk_size, 1), strict=True)
    score = partial(checkpoint, scored, use_reentrant=False) if states.requires_grad else scored
    logprobs, entropies = zip(*(score(*chunk) for chunk in chunks), strict=True)
    return torch.cat(logprobs, 1), torch.cat(entropies, 1)
