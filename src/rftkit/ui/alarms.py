"""What has gone wrong in a run: its steps' alarms, and the failures that no step records."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rftkit.records import Alarm, Blame, Cause, FailedRollout, Json, Step, Trajectory
from rftkit.rollouts.failures import failure_alarms, failure_headline
from rftkit.ui.runs import Run

_CAUSES = {cause.value for cause in Cause}


def alarms(steps: list[Step]) -> list[Json]:
    """Each kind of alarm once, in its latest words, the most recent first."""
    kinds: dict[tuple[str, str], list[tuple[int, Alarm]]] = defaultdict(list)
    for step in reversed(steps):
        for alarm in step.alarms:
            # Those without a headline share a code, and each says something of its own.
            kinds[alarm.code, "" if alarm.headline else alarm.text].append((step.step, alarm))
    shown = []
    for (code, _), raised in kinds.items():
        latest, total = raised[0][1], sum(alarm.count for _, alarm in raised)
        cause = code if code in _CAUSES else None
        headline = failure_headline(code, total) if cause else latest.headline
        at = list(dict.fromkeys(step for step, _ in raised))
        words = {"headline": headline, "detail": latest.text}
        shown.append({"code": code, "cause": cause, "steps": at, **words})
    return shown


def unfinished_step(run: Run, step: int) -> list[Trajectory]:
    """The rollouts that were begun for a step, and that none has trained on."""
    begun = run.queries.counted("train", step)
    if not begun:
        return []
    consumed = {number for each in run.steps for number in each.groups}
    return [each for each in begun if each.rollout.slot and each.rollout.slot.group not in consumed]


def phase_alarms(phase: str, failed: list[FailedRollout], filters: Json | None) -> Iterator[Json]:
    """In the terminal's words, less the misses. `filters` lead to the rollouts."""
    for alarm in failure_alarms(each for each in failed if each.blame is not Blame.MISS):
        yield {
            "phase": phase,
            "headline": failure_headline(alarm.code, alarm.count),
            "detail": alarm.text,
            "cause": alarm.code,
            "filters": filters,
            "steps": [],
        }


def validation_alarms(run: Run) -> Iterator[Json]:
    """Each cause once, in the words of the latest validation that had it."""
    counts: dict[str, dict[int, int]] = defaultdict(dict)
    for each in run.evals:
        for cause, count in (Counter(each.failures) - Counter(each.misses)).items():
            counts[cause][each.step] = count
    for cause, by_step in counts.items():
        latest, total = max(by_step), sum(by_step.values())
        phase = f"Validation after step {latest}"
        if len(by_step) > 1:
            phase = f"{len(by_step)} validations, the latest after step {latest}"
        if cause not in _CAUSES:
            headline = f"The judge left {total:,} rollouts unscored"
            detail = "They do not count towards the win rate."
            yield {"phase": phase, "headline": headline, "detail": detail, "steps": []}
            continue
        failed = run.failed(run.queries.counted("validation", latest))
        alike = [each for each in failed if each.cause.value == cause]
        for alarm in phase_alarms(phase, alike, {"split": "validation"}):
            yield alarm | {"headline": failure_headline(cause, total)}
