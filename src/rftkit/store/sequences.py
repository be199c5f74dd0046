"""Which turns of a rollout are trained as one sequence. Token ids alone decide."""

from collections.abc import Sequence

from rftkit.store.records import Turn


def continued(turns: Sequence[Turn]) -> list[int | None]:
    """For each turn, the earlier one whose sequence it goes on with, or None if it starts one."""
    parents: list[int | None] = []
    tips: list[int] = []
    for index, turn in enumerate(turns):
        parent = next((tip for tip in reversed(tips) if extends(turn, turns[tip])), None)
        # A sequence that two turns continue goes to the first.
        if parent is not None:
            tips.remove(parent)
        if ended_itself(turn):
            tips.append(index)
        parents.append(parent)
    return parents


def extends(turn: Turn, earlier: Turn) -> bool:
    """Whether this turn's prompt begins with the earlier one's prompt and reply."""
    prompt, start = turn.prompt_token_ids, len(earlier.prompt_token_ids)
    return (
        start > 0
        and prompt[start : start + len(earlier.token_ids)] == earlier.token_ids
        and prompt[:start] == earlier.prompt_token_ids
    )


def ended_itself(turn: Turn) -> bool:
    """ART would use the template to invent an ending for a reply that was cut short."""
    return turn.finish_reason != "length" and not turn.request.get("stop")
