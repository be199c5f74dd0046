"""Supervised training on any `art.Backend`, through its `_train_sft`."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import art

from rftkit.errors import UsageError
from rftkit.records import SupervisedBatch


async def train_sft(
    backend: Any, model: Any, batches: Sequence[SupervisedBatch]
) -> dict[str, float]:
    """Train, and return our metrics. With no batches, it only finds whether the backend can."""
    turns = [turn for batch in batches for turn in batch.turns]
    # ART trains either every assistant message, worked examples included, or only the last.
    trajectories = [
        art.Trajectory(messages_and_choices=[*turn.messages, turn.reply], tools=turn.tools)  # type: ignore[arg-type,list-item]
        for turn in turns
    ]
    # Its batches all have one size.
    size = round(len(turns) / len(batches)) if batches else 1
    rates = [batch.learning_rate for batch in batches for _ in batch.turns][::size]
    config = art.TrainSFTConfig(learning_rate=rates or 0, batch_size=size, assistant_turns="last")
    before = model._internal_config
    if turns and turns[0].variables:
        model._internal_config = {**(before or {}), "chat_template_kwargs": turns[0].variables}
    try:
        results = [each async for each in backend._train_sft(model, trajectories, config, {})]
    except NotImplementedError:
        raise UsageError(
            f"{type(backend).__name__} does no supervised training. Remove [warm_start], or use "
            "another backend."
        ) from None
    finally:
        model._internal_config = before
    if not results:
        return {"dropped_turns": len(turns)}
    return {
        "loss": fmean(each.get("loss/train", 0) for each in results),
        "optimizer_steps": len(results),
        "trained_tokens": results[-1].get("data/step_trainable_assistant_tokens", 0),
        "dropped_turns": results[-1].get("data/step_num_dropped_trajectories", 0),
    }
