"""The adapter being trained: its optimiser, its checkpoints and its earlier steps."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rftkit.backends.checkpoints import Checkpoints
from rftkit.backends.embedded.learning.batch import TokenBatch
from rftkit.backends.embedded.learning.optimizers import Optimizers, Rule
from rftkit.backends.embedded.learning.sizing import sized_update
from rftkit.backends.embedded.learning.supervised import CrossEntropy
from rftkit.backends.embedded.learning.targets import Targets
from rftkit.backends.embedded.model.devices import is_out_of_memory, release_memory
from rftkit.backends.embedded.model.limits import MEMORY_ADVICE
from rftkit.backends.embedded.model.lora import Adapter
from rftkit.backends.embedded.model.runner import Example, LoadedModel, Objective
from rftkit.backends.integrity import ADAPTER_FILES, TEMPLATE_FILE
from rftkit.backends.protocol import UpdateSize
from rftkit.backends.starting_point import StartingPoint
from rftkit.errors import RunError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_OPTIMIZER_FILE = "optimizer.safetensors"
_MAX_GRADIENT_NORM = 0.1  # ART's
# At a fixed rate the movement is only shown, which is not worth a whole forward pass.
_MEASURED_SHARE = 0.125


class Learner:
    reference_step: int | None = None
    """The policy step that the KL penalty is measured from, if not the run's starting point."""

    def __init__(self, model: LoadedModel, checkpoints: Checkpoints, start: StartingPoint) -> None:
        self._runner, self._lora, self._checkpoints = model.runner, model.lora, checkpoints
        self._optimizers = Optimizers(self._lora.weights)
        self._parameters = self._optimizers.parameters
        self._selected: int | None = None
        self._served: dict[int, Adapter] = {}
        self._init, self._template = start.learner.init_adapter, start.template
        self.steps = frozenset(checkpoints.steps())
        if self.steps:
            self._restore(self.step)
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

    def update(self, batch: TokenBatch, size: UpdateSize) -> dict[str, float]:
        """Train on the whole batch, and save the result as the next policy step."""
        if size.target is None:
            self.take_gradient(batch)
            metrics = batch.first_metrics()
            metrics["gradient_norm"] = self.optimize("adam", size.learning_rate, "train")
            metrics["movement"] = self.measure(batch, _MEASURED_SHARE)
        else:
            trainee = _Trainee(self, batch)
            sized = sized_update(trainee, size)
            metrics = trainee.metrics | sized._asdict()
        self._publish()
        return metrics

    def go_back(self, step: int) -> None:
        """Save an earlier step's weights and optimiser as the next policy step."""
        self._current = None
        self._restore(step)
        self._publish()

    def imitate(self, batches: Iterable[tuple[CrossEntropy, float]]) -> dict[str, float]:
        """Take an optimiser step on each batch at its rate, and save one policy step for all."""
        done = []
        for batch, rate in batches:
            self.take_gradient(batch)
            done.append((self.optimize("adam", rate, "warm_start"), batch.total, len(batch)))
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

    def take_gradient(self, batch: TokenBatch | CrossEntropy) -> None:
        self._retry_out_of_memory(partial(self._backward, batch))

    def measure(self, batch: TokenBatch, share: float) -> float:
        return self._retry_out_of_memory(partial(batch.measure, self._policy_pass, share))

    def weights_now(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self._parameters]

    @torch.no_grad()
    def shrink(self, start: list[Tensor], share: float) -> None:
        """Keep only this share of the change since the weights were `start`."""
        for weight, first in zip(self._parameters, start, strict=True):
            weight.copy_(first.lerp(weight, share) if share else first)
        # Or the momentum would take the next update to where this one was kept from.
        self._optimizers.damp(share)

    def optimize(self, rule: Rule, learning_rate: float, table: str) -> float:
        """One optimiser step. Returns the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise RunError(
                "The gradient is not a number, so no update was made. Start a new run from "
                f"an earlier checkpoint (train.init_adapter) with a lower {table}.learning_rate."
            )
        self._current = None
        self._optimizers.step(rule, learning_rate)
        return norm.item()

    def _publish(self) -> None:
        self._save(self.step + 1)
        self._current = self.step

    def _backward(self, batch: TokenBatch | CrossEntropy) -> None:
        # Zeros and not None, so that a weight which a batch never reached has optimiser state too.
        for weight in self._parameters:
            weight.grad = torch.zeros_like(weight)
        if isinstance(batch, TokenBatch):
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
        with self._checkpoints.writing(step) as folder:
            try:
                self._lora.save(folder)
                if self._template:
                    (folder / TEMPLATE_FILE).write_text(self._template, encoding="utf-8")
                save_file(self._optimizers.state(), folder / _OPTIMIZER_FILE)
            except SafetensorError as error:  # how it reports a full disk
                raise OSError(error) from error
        self._served[step] = self._lora.prepared(self._lora.weights)
        self.steps |= {step}

    def _restore(self, step: int) -> None:
        folder = self._checkpoints.open(step)
        self._checkpoints.open(step, only=[_OPTIMIZER_FILE])  # 0.1.0 did not list its files
        self._lora.restore(self._lora.read(folder))
        saved = {key: w.shape for key, w in load_file(folder / ADAPTER_FILES[1]).items()}
        self._optimizers.restore(load_file(folder / _OPTIMIZER_FILE), saved)


class _Trainee:
    """The learner during one update that sizes itself. `metrics` are those of its first pass."""

    def __init__(self, learner: Learner, batch: TokenBatch) -> None:
        self._learner, self._batch = learner, batch
        self._start = learner.weights_now()
        self.metrics: dict[str, float] = {}

    def take_gradient(self) -> float:
        self._learner.take_gradient(self._batch)
        self.metrics = self.metrics or self._batch.first_metrics()
        return self._batch.moved()

    def step(self, learning_rate: float) -> None:
        norm = self._learner.optimize("muon", learning_rate, "train")
        self.metrics.setdefault("gradient_norm", norm)

    def measure(self) -> float:
        return self._learner.measure(self._batch, share=1)

    def shrink(self, share: float) -> None:
        self._learner.shrink(self._start, share)
