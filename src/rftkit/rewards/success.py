"""What counts as a success. Unless the user says, a reward of 1 does, if 1 can be the top."""

import math
from collections.abc import Collection, Iterable

from rftkit.errors import UsageError

SETTING = "eval.success_threshold"

USUAL_TOP = 1.0
_THUMBS_DOWN = (0, -1)


def reaches(reward: float, threshold: float) -> bool:
    """Whether a reward is high enough, but for rounding, even that of 32-bit floats."""
    return reward >= threshold or math.isclose(reward, threshold, rel_tol=5e-7, abs_tol=1e-12)


def threshold_for(given: float | None, rewards: Iterable[float]) -> float | None:
    """The reward of a success: the `given` one, or else 1. None if some reward is above that 1."""
    if given is not None:
        return given
    return USUAL_TOP if reaches(USUAL_TOP, max(rewards, default=0)) else None


def required_threshold(
    given: float | None, rewards: Collection[float], need: str, setting: str = SETTING
) -> float:
    """As `threshold_for`, but asks for the `setting` where that has no answer."""
    threshold = threshold_for(given, rewards)
    if threshold is None:
        raise UsageError(ask_for_threshold(rewards, need, setting))
    return threshold


def pass_mark(given: float | None, rewards: Collection[float], need: str, setting: str) -> float:
    """The threshold for choosing what to imitate.

    A model in training may not have reached the top yet. But some of these are meant to be good,
    so scores that all stay under 1 show another scale too.
    """
    threshold = required_threshold(given, rewards, need, setting)
    if given is None and _stay_under_the_top(rewards):
        raise UsageError(ask_for_threshold(rewards, need, setting))
    return threshold


def doubt_about_success(given: float | None, rewards: Collection[float]) -> str | None:
    """What to tell a user whose rollouts' rewards may be on another scale, if they may."""
    if threshold_for(given, rewards) is None:
        return ask_for_threshold(rewards)
    if given is None and _stay_under_the_top(rewards):
        return (
            f"Success is a reward of 1, and the highest here is {max(rewards):g}. If a perfect "
            f"rollout earns less than 1, set {SETTING} to the lowest reward that counts."
        )
    return None


def _stay_under_the_top(rewards: Collection[float]) -> bool:
    are_scores = any(reward not in _THUMBS_DOWN for reward in rewards)
    return are_scores and not reaches(max(rewards), USUAL_TOP)


def ask_for_threshold(
    rewards: Collection[float], need: str = "which rollouts succeed", setting: str = SETTING
) -> str:
    """`need` completes "so it is not known", as in "which transcripts are good"."""
    return (
        f"The highest reward is {max(rewards):g} and not 1, so it is not known {need}. Set "
        f"{setting} to the lowest reward that counts as a success."
    )
