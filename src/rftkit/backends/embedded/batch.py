"""ART's trajectory groups as one flat list of trained tokens, and ART's loss over them."""

from collections.abc import Iterator, Sequence
from typing import Any

import art
import torch
from art.loss import AlignedLossInputs, loss_fn
from art.preprocessing.tokenize import TokenizedResult, tokenize_trajectory_groups
from torch import Tensor

from rftkit.backends.embedded.distribution import Distribution
from rftkit.backends.embedded.grammar import Grammars
from rftkit.backends.embedded.targets import Pass, Targets
from rftkit.errors import RunError


class Batch:
    """`options` are those of ART's `loss_fn`."""

    def __init__(
        self,
        groups: Sequence[art.TrajectoryGroup],
        tokenizer: Any,
        grammars: Grammars,
        options: art.dev.TrainConfig | None = None,
    ) -> None:
        self._options = options or {}
        self._targets = Targets()
        self.examples = self._targets.examples
        values = []
        for result in tokenize_trajectory_groups(
            tokenizer, list(groups), allow_training_without_logprobs=False, scale_rewards=True
        ):
            drawn_from = dict(_distributions(result, grammars))
            trained = [position for position, mask in enumerate(result.assistant_mask) if mask]
            if not drawn_from.keys() >= set(trained):
                raise RunError(
                    "A token to be trained does not follow the prompt that it was sampled "
                    "under. Trajectories must hold chat exchanges with exact token ids."
                )
            self._targets.add(result.token_ids, {p: drawn_from[p] for p in trained})
            values += [(result.logprobs[p], result.advantage, result.weight) for p in trained]
        self._sampled_logprobs, advantages, weights = torch.tensor(values).view(-1, 3).unbind(1)
        # The scaling that ART's packer applies, so that a learning rate means the same as there.
        self.weights = weights / weights.mean()
        self.advantages = advantages / (advantages.abs() * self.weights).mean()
        lengths = torch.tensor(
            [len(example.targets) for example in self.examples], dtype=torch.long
        )
        self._sequences = torch.repeat_interleave(lengths) + 1
        self._slopes: Tensor | None = None
        self._gaps, self._entropies = torch.zeros(2, len(self))
        self._losses: list[float] = []
        self._kl: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._targets)

    def survey(self, current: Pass, reference: Pass) -> None:
        """Prepare for a loss in which one token's share depends on other tokens.

        `loss` sees the batch a piece at a time. So such a loss is first taken over the whole batch,
        and each piece then follows its slope with respect to that piece's logprobs.
        """
        penalised = bool(self._options.get("kl_penalty_coef"))
        if not penalised and self._options.get("importance_sampling_level", "token") == "token":
            return
        references = self._targets.scores(reference)[None] if penalised else None
        scores = self._targets.scores(current).requires_grad_()
        loss = self._art_loss(list(range(len(self))), scores, references)
        (self._slopes,) = torch.autograd.grad(loss, scores)
        if references is not None:
            self._kl = {"kl": (scores.detach() - references).mean().item()}

    def loss(self, logits: Tensor, predicts: list[list[int]]) -> Tensor:
        """These targets' share of the batch's loss, or something with the same gradient."""
        targets, current, logprobs = self._targets.score(logits, predicts)
        gap = current.detach() - self._sampled_logprobs[targets]
        self._gaps[targets], self._entropies[targets] = gap, logprobs.entropy().cpu()
        if self._slopes is None:
            return self._art_loss(targets, current, None)
        return current @ self._slopes[targets]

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

    def metrics(self) -> dict[str, float]:
        """Averages over the trained tokens, once `loss` has seen them all."""
        return {
            "loss": sum(self._losses) / len(self),
            "entropy": self._entropies.mean().item(),
            "importance_ratio": self._gaps.exp().mean().item(),
            "logprob_gap_max": self._gaps.abs().max().item(),
            "trained_tokens": len(self),
            **self._kl,
        }


def _distributions(
    result: TokenizedResult, grammars: Grammars
) -> Iterator[tuple[int, Distribution]]:
    """What each sampled position of this sequence was drawn from, going by its request."""
    for exchange in result.trajectory.exchanges.chat_completions:
        request: Any = exchange.request
        response: Any = exchange.response
        for choice in response.choices:
            prompt = getattr(choice, "prompt_token_ids", None) or response.prompt_token_ids
            whole = prompt + choice.token_ids
            if result.token_ids[: len(whole)] != whole:
                continue
            matcher = grammars.matcher(request)
            for position, token in enumerate(choice.token_ids, len(prompt)):
                allowed = matcher.compute_bitmask() if matcher else None
                yield (
                    position,
                    Distribution(
                        request.get("temperature", 1.0), request.get("top_p", 1.0), allowed
                    ),
                )
                if matcher:
                    matcher.consume_token(token)
