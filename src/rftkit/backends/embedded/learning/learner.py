"""The adapter being trained: its optimiser, its checkpoints and its earlier steps."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from rftkit.backends.checkpoints import Checkpoints
from rftkit.backends.embedded.learning.batch import Batch
from rftkit.backends.embedded.learning.supervised import CrossEntropy
from rftkit.backends.embedded.learning.targets import Targets
from rftkit.backends.embedded.model.devices import is_out_of_memory, release_memory
from rftkit.backends.embedded.model.limits import MEMORY_ADVICE
from rftkit.backends.embedded.model.lora import Adapter
from rftkit.backends.embedded.model.peft_adapters import unnested
from rftkit.backends.embedded.model.runner import Example, LoadedModel, Objective
from rftkit.backends.integrity import ADAPTER_FILES, TEMPLATE_FILE
from rftkit.backends.starting_point import StartingPoint
from rftkit.errors import RunError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_OPTIMIZER_FILE = "optimizer.safetensors"
# ART's values on a GPU, so that what is tuned here carries over.
_BETAS, _WEIGHT_DECAY, _MAX_GRADIENT_NORM = (0.9, 0.99), 0.1, 0.1


class Learner:
    reference_step: int | None = None
    """The policy step that the KL penalty is measured from, if not the run's starting point."""

    def __init__(self, model: LoadedModel, checkpoints: Checkpoints, start: StartingPoint) -> None:
        self._runner, self._lora, self._checkpoints = model.runner, model.lora, checkpoints
        self._parameters = [weight for _, weight in sorted(self._lora.weights.items())]
        self._optimizer = torch.optim.AdamW(
            self._parameters, betas=_BETAS, weight_decay=_WEIGHT_DECAY, fused=True
        )
        self._selected: int | None = None
        self._served: dict[int, Adapter] = {}
        self._init, self._template = start.learner.init_adapter, start.template
        self.steps = frozenset(checkpoints.steps())
        if self.steps:
            self._restore(checkpoints.open(self.step))
        else:
            if self._init:
                self._lora.restore(self._lora.read(Path(self._init)))
            self._save(0)
        # The step that the weights being trained are those of, unless its checkpoint failed.
        self._current: int | None = self.step

    @property
    def step(self) -> int:
        return max(self.steps)

    def select(self, step: int) -> None:
        """Make the model sample with the weights of a step that has a checkpoint."""
        if step != self._selected:
            if step not in self._served:
                weights = self._lora.read(self._checkpoints.open(step))
                self._served[step] = self._lora.prepared(weights)
            self._lora.use(self._served[step])
            self._selected = step

    def score(self, targets: Targets) -> list[float]:
        """The targets' logprobs under the newest weights."""
        return self._retry_out_of_memory(partial(targets.scores, self._policy_pass)).tolist()

    def update(self, batch: Batch, learning_rate: float) -> dict[str, float]:
        """Take one optimiser step on the whole batch, and save it as the next policy step."""
        norm = self._optimize(batch, learning_rate)
        self._publish()
        return {**batch.metrics(), "gradient_norm": norm}

    def imitate(self, batches: Iterable[tuple[CrossEntropy, float]]) -> dict[str, float]:
        """Take an optimiser step on each batch at its rate, and save one policy step for all."""
        done = [(self._optimize(each, rate), each.total, len(each)) for each, rate in batches]
        self._publish()
        norms, losses, tokens = map(sum, zip(*done, strict=True))
        return {
            "loss": losses / tokens,
            "gradient_norm": norms / len(done),
            "optimizer_steps": len(done),
            "trained_tokens": tokens,
        }

    def prune(self, keep: list[int]) -> None:
        self.steps &= {*keep, self.step}
        self._checkpoints.keep_only(self.steps)
        # Kept steps may be many, and one that is asked for again is read back.
        self._served = {s: weights for s, weights in self._served.items() if s == self.step}

    def _retry_out_of_memory(self, work: Callable[[], T]) -> T:
        self._selected = None
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if not (tokens := self._runner.chunks.shrink()):
                    raise RunError(
                        f"The update ran out of memory. {MEMORY_ADVICE} Smaller chunks did not "
                        "help. The step's rollouts are kept for when you run the same command."
                    ) from None
            logger.warning("The update ran out of memory. Trying chunks of %d tokens.", tokens)
            release_memory()

    def _optimize(self, batch: Batch | CrossEntropy, learning_rate: float) -> float:
        """One optimiser step. Returns the gradient's norm before clipping."""
        self._retry_out_of_memory(partial(self._backward, batch))
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            table = "train" if isinstance(batch, Batch) else "warm_start"
            raise RunError(
                "The gradient is not a number, so no update was made. Start a new run from "
                f"an earlier checkpoint (train.init_adapter) with a lower {table}.learning_rate."
            )
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._current = None
        self._optimizer.step()
        return norm.item()

    def _publish(self) -> None:
        self._save(self.step + 1)
        self._current = self.step

    def _backward(self, batch: Batch | CrossEntropy) -> None:
        # Zeros and not None, so that a weight which a batch never reached has optimiser state too.
        for weight in self._parameters:
            weight.grad = torch.zeros_like(weight)
        if isinstance(batch, Batch):
            batch.prepare(self._policy_pass, self._reference_pass)
        with self._lora.learning():
            self._runner.backpropagate(batch.examples, batch.loss, self._current)

    def _policy_pass(self, examples: Sequence[Example], objective: Objective) -> None:
        self._lora.select(self._lora.weights)
        self._runner.backpropagate(examples, objective, self._current)

    def _reference_pass(self, examples: Sequence[Example], objective: Objective) -> None:
        self._lora.use(self._reference_weights)
        self._runner.backpropagate(examples, objective)

    @cached_property
    def _reference_weights(self) -> Adapter:
        if self.reference_step is not None:
            return self._lora.prepared(self._lora.read(self._checkpoints.open(self.reference_step)))
        if self._init:
            return self._lora.prepared(self._lora.read(Path(self._init)))
        return self._lora.prepared({k: torch.zeros_like(w) for k, w in self._lora.weights.items()})

    def _save(self, step: int) -> None:
        # One tensor for each kind of state: writing a thousand small ones takes far longer.
        states = [self._optimizer.state[weight] for weight in self._parameters]
        state = {name: torch.cat([s[name].flatten() for s in states]).cpu() for name in states[0]}
        with self._checkpoints.writing(step) as folder:
            try:
                self._lora.save(folder)
                if self._template:
                    (folder / TEMPLATE_FILE).write_text(self._template, encoding="utf-8")
                save_file(state, folder / _OPTIMIZER_FILE)
            except SafetensorError as error:  # how it reports a full disk
                raise OSError(error) from error
        self._served[step] = self._lora.prepared(self._lora.weights)
        self.steps |= {step}

    def _restore(self, folder: Path) -> None:
        self._checkpoints.open(self.step, only=[_OPTIMIZER_FILE])  # 0.1.0 did not list its files
        self._lora.restore(self._lora.read(folder))
        # The state is in the order of the checkpoint's own names, and 0.1.0 adapted vision towers.
        saved = {k: w.shape for k, w in sorted(load_file(folder / ADAPTER_FILES[1]).items())}
        ours = {unnested(key): weight for key, weight in self._lora.weights.items()}
        for name, joined in load_file(folder / _OPTIMIZER_FILE).items():
            shapes = [() if name == "step" else shape for shape in saved.values()]
            parts = joined.split([math.prod(shape) for shape in shapes])
            for key, part, shape in zip(saved, parts, shapes, strict=True):
                if (weight := ours.get(unnested(key))) is not None:
                    state = self._optimizer.state[weight]
                    moment = part.view(shape).to(weight.device, copy=True)
                    state[name] = moment if name == "step" else _widened(moment, weight)


def _widened(moment: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """With zeros for the ranks that a checkpoint lacks. The fused optimiser checks no shape."""
    wide = torch.zeros_like(weight)
    wide[: moment.shape[0], : moment.shape[1]] = moment
    return wide
