"""Chooses which of a step's alarms to print. Its line counts its failures whatever is printed."""

import re
from collections.abc import Sequence

from rftkit.records import Alarm, Step

_RECENT_STEPS = 10
# Counts, rollout ids and the lines of tasks differ each time that the same thing goes wrong.
_PARTICULARS = re.compile(r" \(Tasks?: .*?\.\)|\d+")


def unrepeated(step: Step, earlier: Sequence[Step]) -> list[Alarm]:
    """Those that say something that the last ten steps' did not."""
    recent = [alarm for each in earlier[-_RECENT_STEPS:] for alarm in each.alarms]

    def is_new(alarm: Alarm) -> bool:
        alike = [each for each in recent if each.code == alarm.code]
        if not alike or alarm.code in step.metrics:  # A rate's alarm returns only if it is worse.
            return True
        # A miss quotes the model, which seldom errs in the same words twice.
        if step.misses.get(alarm.code) == alarm.count:
            return False
        return _gist(alarm) not in map(_gist, alike)

    return list(filter(is_new, step.alarms))


def _gist(alarm: Alarm) -> str:
    return _PARTICULARS.sub("", alarm.text)
