"""Replies to imitate as one flat list of trained tokens, and their cross-entropy."""

from collections.abc import Iterable

from torch import Tensor

from rftkit.backends.embedded.learning.targets import Targets
from rftkit.backends.embedded.learning.trained_sequences import EncodedTurn, from_text


def replies_of(turns: Iterable[EncodedTurn]) -> Targets:
    targets = Targets()
    for each in from_text(turns):
        targets.add(each.tokens, each.drawn_from)
    return targets


class CrossEntropy:
    """The mean loss over the replies' tokens in one batch."""

    def __init__(self, turns: Iterable[EncodedTurn]) -> None:
        self._targets = replies_of(turns)
        self.examples = self._targets.examples
        # By target, since a pass that ran out of memory is made again.
        self._losses: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._targets)

    def loss(self, logits: Tensor, predicts: list[list[int]]) -> Tensor:
        """These targets' share of the batch's loss."""
        targets, logprobs, _ = self._targets.score(logits, predicts)
        self._losses |= zip(targets, (-logprobs).tolist(), strict=True)
        return -logprobs.sum() / len(self)

    @property
    def total(self) -> float:
        """The sum of the tokens' losses, once `loss` has seen them all."""
        return sum(self._losses.values())
