"""Whether a run's `best` checkpoint is one that anybody would ship knowingly."""

import math
from statistics import fmean

from rftkit.records import Eval, Step
from rftkit.store.run_record import RunRecord

_WINDOW = 3
_STANDARD_ERRORS = 2.5
# A fall of the first share of the rewards' range is never a collapse, and of the second always.
_LEAST_FALL, _SURE_FALL = 0.15, 0.5


def why_useless(
    policy_step: int, record: RunRecord, steps: list[Step], evals: list[Eval]
) -> str | None:
    """Ends the sentence "It has no model worth exporting, as", or is None if it has one."""
    go_on = "Run `rftkit train` again to go on"
    has_warm_start = bool(record["config"].get("warm_start"))
    if has_warm_start and len(steps) < record.get("warm_start", {}).get("steps", 1):
        return f"its warm start is unfinished. {go_on}"
    if not policy_step:
        if not (steps and steps[-1].policy_step):
            return "it has made no update, so its model is untrained. `rftkit show` says why"
        if not any(each.policy_step for each in evals):
            return f"only its untrained model has been validated. {go_on}"
        return "no checkpoint validated better than the untrained model. See `rftkit show`"
    if not evals and (fall := _collapse(steps)):
        return (
            f"its training reward fell {fall}, and it has no validation to choose an earlier "
            "checkpoint by. Train again with validation tasks, so that it can go back after a fall"
        )
    return None


def _collapse(steps: list[Step]) -> str | None:
    """The fall in words, if the last steps earned far less than some earlier ones."""
    rewarded = [step for step in steps if step.reward_mean is not None]
    size = min(_WINDOW, len(rewarded) // 3) or len(rewarded) // 2
    if not size:
        return None
    means = [step.reward_mean or 0.0 for step in rewarded]
    last = fmean(means[-size:])
    peak = max(fmean(means[at : at + size]) for at in range(len(means) - 2 * size + 1))
    # Tasks differ in difficulty, so each group counts once, with the widest spread it could have.
    groups = max(1, sum(len(step.groups) for step in rewarded[-size:]))
    noise = _STANDARD_ERRORS * 0.5 * math.sqrt(2 / groups)
    span = max(1.0, *means) - min(0.0, *means)
    if peak - last > span * min(max(noise, _LEAST_FALL), _SURE_FALL):
        return f"from {peak:.3f} to {last:.3f}"
    return None
