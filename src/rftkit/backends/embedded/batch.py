"""ART's trajectory groups as one flat list of trained tokens, and ART's loss over them."""

from collections.abc import Iterator, Sequence
from typing import Any

import art
import torch
from art.loss import AlignedLossInputs, loss_fn
from art.preprocessing.tokenize import TokenizedResult, tokenize_trajectory_groups
from torch import Tensor

from rftkit.backends.embedded.distribution import Distribution, LogProbs
from rftkit.backends.embedded.grammar import Grammars
from rftkit.backends.embedded.network import Example
from rftkit.errors import RunError


class Batch:
    def __init__(
        self, groups: Sequence[art.TrajectoryGroup], tokenizer: Any, grammars: Grammars
    ) -> None:
        self.examples: list[Example] = []
        self._distributions: list[Distribution] = []
        tokens: list[int] = []
        values = []
        for result in tokenize_trajectory_groups(
            tokenizer, list(groups), allow_training_without_logprobs=False, scale_rewards=True
        ):
            drawn_from = dict(_distributions(result, grammars))
            self.examples.append(example := Example(result.token_ids, {}))
            for position in (p for p, trained in enumerate(result.assistant_mask) if trained):
                example.targets[position] = len(tokens)
                tokens.append(result.token_ids[position])
                values.append((result.logprobs[position], result.advantage, result.weight))
                if position not in drawn_from:
                    raise RunError(
                        "A token to be trained does not follow the prompt that it was sampled "
                        "under. Trajectories must hold chat exchanges with exact token ids."
                    )
                self._distributions.append(drawn_from[position])
        self._tokens = torch.tensor(tokens, dtype=torch.long)
        self._sampled_logprobs, advantages, weights = torch.tensor(values).view(-1, 3).unbind(1)
        # The scaling that ART's packer applies, so that a learning rate means the same as there.
        self.weights = weights / weights.mean()
        self.advantages = advantages / (advantages.abs() * self.weights).mean()
        self._sums = dict.fromkeys(("loss", "entropy", "importance_ratio"), 0.0)
        self._largest_gap = 0.0

    def __len__(self) -> int:
        return len(self._tokens)

    def loss(self, logits: Tensor, predicts: list[list[int]]) -> Tensor:
        """These targets' share of the batch's loss."""
        targets = [target for some in predicts for target in some]
        tokens, sampled, advantages, weights = (
            values[targets].to(logits.device)
            for values in (self._tokens, self._sampled_logprobs, self.advantages, self.weights)
        )
        pairs = [(row, self._distributions[t]) for row, some in enumerate(predicts) for t in some]
        logprobs = LogProbs(logits, pairs, tokens)
        current = logprobs.of(tokens)
        inputs = AlignedLossInputs(
            assistant_mask=torch.ones_like(tokens, dtype=torch.bool),
            old_logprobs=sampled,
            advantages=advantages,
            weights=weights,
            group_ids=torch.zeros_like(tokens),
        )
        loss: Tensor = loss_fn(inputs, current, None, None, {}, reduction="sum").policy_loss
        gap = current.detach() - sampled
        self._sums["loss"] += loss.item()
        self._sums["entropy"] += logprobs.entropy().sum().item()
        self._sums["importance_ratio"] += gap.exp().sum().item()
        self._largest_gap = max(self._largest_gap, gap.abs().max().item())
        return loss / len(self)

    def metrics(self) -> dict[str, float]:
        """Averages over the trained tokens, once `loss` has seen them all."""
        means = {name: total / len(self) for name, total in self._sums.items()}
        return {**means, "logprob_gap_max": self._largest_gap, "trained_tokens": len(self)}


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
