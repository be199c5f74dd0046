"""Averages of the `metrics` that a handler returns."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

from rftkit.records import Trajectory

PREFIX = "agent/"
"""Sets them apart, in the `metrics` of a step or a validation, from ours of the same name."""

# A handler that puts an id in a name must not make every record as large as its batch.
_MOST_NAMES = 200


class Means(NamedTuple):
    """Each metric's mean under its prefixed name, and how many `rollouts` gave it under its own.

    A rollout that fails gives none, so a mean may leave out just those that would raise it.
    """

    values: dict[str, float]
    rollouts: dict[str, int]


def averaged(trajectories: Iterable[Trajectory]) -> Means:
    values = defaultdict(list)
    for trajectory in trajectories:
        for name, value in (trajectory.rollout.metrics or {}).items():
            values[name].append(value)
    commonest = sorted(values, key=lambda name: (-len(values[name]), name))[:_MOST_NAMES]
    names = sorted(commonest)
    return Means(
        {PREFIX + name: fmean(values[name]) for name in names},
        {name: len(values[name]) for name in names},
    )


def own(metrics: Mapping[str, float]) -> dict[str, float]:
    """The handler's among a record's metrics, under the names that it gave them."""
    return {name.removeprefix(PREFIX): v for name, v in metrics.items() if name.startswith(PREFIX)}


def described(metrics: Mapping[str, float], rollouts: Mapping[str, int]) -> str:
    """The handler's means in one line. A count that they all share is given once."""
    means, counts = own(metrics), set(rollouts.values())
    if len(means) > 1 and len(counts) == 1:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in means.items())
        return f"{figures} {_covering(counts.pop())}"
    return ", ".join(f"{name} {described_mean(name, means, rollouts)}" for name in means)


def described_mean(name: str, means: Mapping[str, float], rollouts: Mapping[str, int]) -> str:
    if name not in means:
        return ""
    if name not in rollouts:  # Store format 2 has no counts.
        return f"{means[name]:.4g}"
    return f"{means[name]:.4g} {_covering(rollouts[name])}"


def _covering(count: int) -> str:
    return "(1 rollout)" if count == 1 else f"({count:,} rollouts)"
