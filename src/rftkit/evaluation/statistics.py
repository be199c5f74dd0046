"""Statistics over tasks. Samples of one task are not independent, so each task counts once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

TAIL = 0.025
"""The chance that a 95% interval misses on one side."""


@dataclass(frozen=True, slots=True)
class Estimate:
    """A mean over `tasks`, with its 95% interval unless there is only one."""

    mean: float
    low: float | None
    high: float | None
    tasks: int


def mean_of(values: Sequence[float], candidates: int = 1) -> Estimate | None:
    """The mean, with Student's interval.

    If it may be the luckiest of several `candidates`, the lower end allows for that.
    """
    from scipy.special import stdtrit  # only now, because it is slow to import

    if len(values) < 2:
        return Estimate(values[0], None, None, 1) if values else None
    mean, count = fmean(values), len(values)
    error = stdev(values) / math.sqrt(count)
    below, above = (float(stdtrit(count - 1, 1 - tail)) * error for tail in _tails(candidates))
    return Estimate(mean, mean - below, mean + above, count)


def rate_of(shares: Sequence[float], candidates: int = 1) -> Estimate | None:
    """The rate, with Wilson's interval, which stays within 0 to 1 and never has zero width."""
    if not shares:
        return None
    rate, count = fmean(shares), len(shares)

    def end(tail: float, sign: int) -> float:
        pull = NormalDist().inv_cdf(1 - tail) ** 2 / count
        margin = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
        return (rate + pull / 2 + sign * margin) / (1 + pull)

    lower, upper = _tails(candidates)
    return Estimate(rate, max(0, end(lower, -1)), min(1, end(upper, 1)), count)


def _tails(candidates: int) -> tuple[float, float]:
    return TAIL / max(1, candidates), TAIL


def pass_at(k: int, samples: int, passes: int) -> float:
    """The chance that any of `k` attempts passes, without bias."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def pass_all(k: int, samples: int, passes: int) -> float:
    """The chance that all of `k` attempts pass, without bias."""
    return math.comb(passes, k) / math.comb(samples, k)
