"""The distribution that a token is drawn from. The sampler and the learner both use this one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_STRIDE = 256


class Distribution(NamedTuple):
    """How logits become probabilities. `allowed` is a grammar's mask, one bit for each token."""

    temperature: float = 1.0
    top_p: float = 1.0
    allowed: bytes | None = None


class LogProbs:
    """Log probabilities for several (row of logits, distribution) pairs, each computed once.

    The learner passes the tokens that were `sampled`: weights that have moved since may have
    pushed one out of the nucleus, where it would score minus infinity.
    """

    def __init__(
        self,
        logits: Tensor,
        pairs: Sequence[tuple[int, Distribution]],
        sampled: Tensor | None = None,
    ) -> None:
        distinct = {pair: index for index, pair in enumerate(dict.fromkeys(pairs))}
        self.index = torch.tensor([distinct[pair] for pair in pairs], device=logits.device)
        rows = [row for row, _ in distinct]
        temperature, top_p, allowed = zip(*(shape for _, shape in distinct), strict=True)
        logits = (logits if rows == list(range(len(logits))) else logits[rows]).float()
        if any(allowed):
            logits = logits.masked_fill(_forbidden(allowed, logits), -torch.inf)
        # Greedy decoding reports the model's own probabilities, as vLLM does.
        if set(temperature) - {0.0, 1.0}:
            logits = logits / logits.new_tensor([t or 1.0 for t in temperature])[:, None]
        if min(top_p) < 1:
            outside = _outside_nucleus(logits.detach(), logits.new_tensor(top_p))
            if sampled is not None:
                outside[self.index, sampled] = False
            logits = logits.masked_fill(outside, -torch.inf)
        self._logits, logits = logits, logits.detach()
        self._probabilities = logits.softmax(-1)
        # The log of the softmax's denominator, without a second exponential of every logit.
        self._log_mass = logits.amax(-1) - self._probabilities.amax(-1).log()

    def of(self, tokens: Tensor) -> Tensor:
        """Each pair's logprob of its token. A backward pass uses this object up."""
        picked: Tensor = _Pick.apply(self._logits, self._probabilities, self.index, tokens)
        return picked - self._log_mass[self.index]

    def entropy(self) -> Tensor:
        expected = (self._probabilities * self._logits.detach()).nansum(-1)
        return (self._log_mass - expected)[self.index]

    def draw(self, uniforms: Sequence[float | None]) -> list[int]:
        """A token for each pair, by its own random number in [0, 1); the likeliest for None."""
        probabilities = self._probabilities
        # A running sum over a whole vocabulary is slow, so find the stride and then the token.
        if spare := -probabilities.shape[1] % _STRIDE:
            probabilities = torch.nn.functional.pad(probabilities, (0, spare))
        strides = probabilities.unflatten(1, (-1, _STRIDE))
        masses, sums = strides.cpu().numpy(), strides.sum(2).cpu().numpy()
        tokens = []
        for row, uniform in zip(self.index.tolist(), uniforms, strict=True):
            if not sums[row].sum() > 0:
                raise FloatingPointError("the model's output is not a number")
            if uniform is None:
                tokens.append(int(masses[row].argmax()))
            else:
                stride, remainder = _locate(sums[row], uniform)
                tokens.append(stride * _STRIDE + _locate(masses[row, stride], remainder)[0])
        return tokens


class _Pick(torch.autograd.Function):
    """Some logits, with the gradient of their logprobs, which it makes in the softmax's memory."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, softmax: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.save_for_backward(softmax, rows, tokens)
        return logits[rows, tokens]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        softmax, rows, tokens = ctx.saved_tensors
        totals = softmax.new_zeros(len(softmax)).index_add_(0, rows, gradients[0])
        softmax.mul_(-totals[:, None]).index_put_((rows, tokens), gradients[0], accumulate=True)
        return softmax, None, None, None


def _locate(masses: np.ndarray, fraction: float) -> tuple[int, float]:
    """The entry at `fraction` of the total mass, and how far into that entry it falls."""
    ends = masses.cumsum(dtype=np.float64)
    point = min(fraction * ends[-1], np.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(point, side="right"))
    start = ends[index - 1] if index else 0.0
    return index, (point - start) / (ends[index] - start)


def _forbidden(masks: Sequence[bytes | None], logits: Tensor) -> Tensor:
    forbidden = np.zeros(logits.shape, bool)
    for row, mask in enumerate(masks):
        if mask:
            bits = np.frombuffer(mask, np.uint8)
            forbidden[row] = np.unpackbits(bits, count=logits.shape[1], bitorder="little") == 0
    return torch.from_numpy(forbidden).to(logits.device)


def _outside_nucleus(logits: Tensor, top_p: Tensor) -> Tensor:
    probabilities, order = logits.softmax(-1).sort(descending=True, stable=True)
    before = probabilities.cumsum(-1) - probabilities
    outside = (before >= top_p[:, None]) & (top_p[:, None] < 1)
    outside[:, 0] = False
    return outside.scatter(1, order, outside)
