"""The tokens that rollouts used, as their model's server reported them."""

from collections.abc import Iterable

from rftkit.records import Trajectory

_KINDS = ("prompt_tokens", "completion_tokens")


def tokens_of(trajectories: Iterable[Trajectory]) -> dict[str, int | None]:
    """The totals, which are None if no call was recorded or any came without its usage.

    A provider gives none for a stream unless the agent asks for it.
    """
    usages = [turn.response.get("usage") for each in trajectories for turn in each.turns]
    known = [usage for usage in usages if usage]
    if not known or len(known) < len(usages):
        return dict.fromkeys(_KINDS)
    return {kind: sum(usage[kind] for usage in known) for kind in _KINDS}
