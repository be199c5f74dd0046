"""Groups of rollouts as one flat list of trained tokens, and ART's loss over them."""

from collections.abc import Iterable, Sequence
from typing import Any

import art
import torch
from art.loss import AlignedLossInputs, loss_fn
from torch import Tensor

from rftkit.backends.agreement import agreement
from rftkit.backends.embedded.learning.sizing import movement
from rftkit.backends.embedded.learning.targets import Pass, Targets
from rftkit.backends.embedded.learning.trained_sequences import (
    EncodedTurn,
    TrainedSequence,
    from_art,
    from_text,
    from_turns,
)
from rftkit.backends.serving.grammar import Grammars
from rftkit.records import Comparison


class TokenBatch:
    """The tokens that one update trains. `options` are those of ART's `loss_fn`.

    Each rollout weighs the same, as in ART, or with `by_token` each token does. Then what a
    group's rollouts have in common cancels exactly, and only their choices are trained.
    """

    def __init__(
        self,
        groups: Sequence[art.TrajectoryGroup | Comparison],
        tokenizer: Any,
        grammars: Grammars,
        options: art.dev.TrainConfig | None = None,
        lessons: Sequence[Sequence[EncodedTurn]] = (),
        by_token: bool = False,
    ) -> None:
        self._options = options or {}
        self._targets = Targets()
        self.examples = self._targets.examples
        values: list[tuple[float, float, float]] = []
        # The counts of examples and of rollouts so far, after each group and each lesson.
        self._ends: list[tuple[int, int]] = []
        rollouts = 0

        def add(sequences: Iterable[TrainedSequence], members: int) -> None:
            nonlocal rollouts
            for each in sequences:
                self._targets.add(each.tokens, each.drawn_from)
                weight = 1 if by_token else each.weight
                values.extend((logprob, each.advantage, weight) for logprob in each.logprobs)
            rollouts += members
            self._ends.append((len(self.examples), rollouts))

        for group in groups:
            if isinstance(group, art.TrajectoryGroup):
                add(from_art(group, tokenizer, grammars), len(group))
            else:
                add(from_turns(group, grammars), len(group))
        self._sampled = len(self)
        for lesson in lessons:
            add(from_text(lesson), 1)
        self._sampled_logprobs, advantages, weights = torch.tensor(values).view(-1, 3).unbind(1)
        # The scaling that ART's packer applies, so that a learning rate means the same as there.
        self.weights = weights / weights.mean()
        self.advantages = advantages / (advantages.abs() * self.weights).mean()
        lengths = torch.tensor(
            [len(example.targets) for example in self.examples], dtype=torch.long
        )
        self._sequences = torch.repeat_interleave(lengths) + 1
        self._logprob_grads: Tensor | None = None
        self._references: Tensor | None = None
        self._scores, self._entropies = torch.zeros(2, len(self))
        self._first_scores: Tensor | None = None
        self._losses: list[float] = []
        self._kl: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._targets)

    def prepare(self, policy: Pass, reference: Pass) -> None:
        """Prepare for a loss in which one token's share depends on other tokens.

        `loss` sees the batch a piece at a time. So such a loss is first taken over the whole batch,
        and each piece then follows its gradient with respect to that piece's logprobs.
        """
        self._losses.clear()  # of an attempt that ran out of memory
        penalised = bool(self._options.get("kl_penalty_coef"))
        if not penalised and self._options.get("importance_sampling_level", "token") == "token":
            return
        if penalised and self._references is None:
            self._references = self._targets.scores(reference)[None]
        references = self._references
        scores = self._targets.scores(policy).requires_grad_()
        loss = self._art_loss(list(range(len(self))), scores, references)
        (self._logprob_grads,) = torch.autograd.grad(loss, scores)
        if references is not None:
            self._kl = {"kl": (scores.detach() - references).mean().item()}

    def loss(self, logits: Tensor, predicts: list[list[int]]) -> Tensor:
        """These targets' share of the batch's loss, or something with the same gradient."""
        targets, current, logprobs = self._targets.score(logits, predicts)
        self._scores[targets] = current.detach()
        if self._first_scores is None:
            self._entropies[targets] = logprobs.entropy().cpu()
        if self._logprob_grads is None:
            return self._art_loss(targets, current, None)
        return current @ self._logprob_grads[targets]

    def _art_loss(self, targets: list[int], current: Tensor, references: Tensor | None) -> Tensor:
        row = torch.tensor([targets])  # ART takes a batch of rows
        inputs = AlignedLossInputs(
            assistant_mask=torch.ones_like(row, dtype=torch.bool),
            old_logprobs=self._sampled_logprobs[row],
            advantages=self.advantages[row],
            weights=self.weights[row],
            group_ids=self._sequences[row],
        )
        result = loss_fn(inputs, current[None], references, None, self._options, reduction="sum")
        loss: Tensor = result.policy_loss
        self._losses.append(loss.item())
        return loss / len(self)

    def first_metrics(self) -> dict[str, float]:
        """Averages over the tokens, once `loss` has first seen them all. Movement is from there."""
        self._first_scores = self._scores.clone()
        metrics = {"loss": sum(self._losses) / len(self), "trained_tokens": len(self), **self._kl}
        if self._sampled:
            gaps = (self._scores - self._sampled_logprobs)[: self._sampled]
            metrics["entropy"] = self._entropies[: self._sampled].mean().item()
            metrics |= agreement(gaps.numpy())
        return metrics

    def moved(self) -> float:
        """The movement that `loss` saw on its latest pass."""
        assert self._first_scores is not None
        return movement(self._first_scores, self._scores, self._ends[-1][1])

    def measure(self, policy: Pass, share: float = 1) -> float:
        """The movement now, by a forward pass over this share of the groups."""
        assert self._first_scores is not None
        examples, rollouts = next(end for end in self._ends if end[0] >= share * len(self.examples))
        scores = self._targets.scores(policy, examples)
        return movement(self._first_scores[: len(scores)], scores, rollouts)
