"""What the sampler and the learner need from a model, however it is computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

LESS_MEMORY = (
    "Lower backend.memory_gb, which sizes the cache and each pass, or backend.max_context. "
    "If the model barely fits, use a smaller one."
)


@dataclass(eq=False)
class Context:
    """The tokens of one generation so far, under the weights of one policy step."""

    tokens: list[int]
    step: int


class Decoder(Protocol):
    """Keeps what it has computed for each context between calls."""

    def admit(self, contexts: Sequence[Context]) -> int:
        """How many of these, oldest first, there is room to advance now. At least one."""

    def next_logits(self, contexts: Sequence[Context]) -> tuple[Tensor, list[int]]:
        """Logits for the next tokens of admitted contexts of one step, and each one's row."""

    def release(self, context: Context) -> None:
        """The generation is over."""

    def forget(self) -> None:
        """Drop all that was computed. A context that goes on is computed afresh."""


@dataclass(frozen=True)
class Example:
    """A sequence to learn from. `targets` maps a trained token's position to its number."""

    tokens: list[int]
    targets: dict[int, int]


# Takes logits, and for each row the numbers of the targets that it predicts. Returns their loss.
Objective = Callable[[Tensor, list[list[int]]], Tensor]


class Network(Protocol):
    def decoder(self) -> Decoder:
        """To be asked for once."""

    def backpropagate(
        self, examples: Sequence[Example], objective: Objective, step: int | None = None
    ) -> None:
        """Add the gradient of the objective, summed over every target, to the adapter's.

        With gradients turned off, it only shows the objective every target. If the selected
        weights are those of a policy `step`, what its decoder computed under it may be used again.
        """
