"""Failed rollouts in counts and in words: what happened, on which tasks, and what to change."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

from rftkit.records import Alarm, Blame, Cause, FailedRollout

_ADVICE = {
    Cause.AGENT_ERROR: "Mend the agent.",
    Cause.ENVIRONMENT_ERROR: "Check what the agent depends on, or lower agent.concurrency.",
    Cause.SKIPPED: "Return a reward, unless the rollout says nothing about the model.",
    Cause.BAD_REQUEST: "Change what the agent sends, since the same request would fail again.",
    Cause.INVALID_REWARD: "A reward is a finite number, or a list of them.",
    Cause.NO_REWARD: (
        'Return {"reward": ...} from the agent or from an agent.grader, or add a [judge] table.'
    ),
    Cause.NO_MODEL_CALL: (
        "Wrap the agent's client with an rftkit adapter, or have a command use OPENAI_BASE_URL or "
        "ANTHROPIC_BASE_URL. A remote agent must be able to reach the runtime: see runtime.host "
        "and runtime.public_url. A slow starter needs a longer agent.first_call_timeout."
    ),
    Cause.CANCELLED: "Something cancelled the handler before it finished.",
    Cause.TIMEOUT: "Find what the agent waits for, or raise agent.timeout.",
    Cause.DISPATCH_ERROR: "Check that agent.target is up and can be reached, or agent.command run.",
    Cause.WORKER_DIED: (
        "A task that kills a worker with no other task beside it is the cause: mend or remove it. "
        "The worker's own message, if any, is in its output."
    ),
    Cause.UPSTREAM_ERROR: "The model server is at fault.",
    Cause.INTERRUPTED: "",
    Cause.PROMPT_TOO_LONG: "Shorten the prompt, or use a model with a longer context.",
    Cause.OUT_OF_TOKENS: "Raise sampling.max_tokens, or reward a reply that was cut short.",
    Cause.CONTEXT_OVERFLOW: "Shorten tool results, or use a model with a longer context.",
}
_CRASH_ADVICE = (
    "An exception after a model call is scored as a miss. If the model is not to blame, mend the "
    'agent, call rftkit.environment_failed(), or set agent.on_error = "retry".'
)
# Messages of these causes that differ only in their counts of tokens are one message.
_ALIKE = (Cause.OUT_OF_TOKENS, Cause.CONTEXT_OVERFLOW, Cause.PROMPT_TOO_LONG)
_COUNTS = re.compile(r"\d+")
_NAMED, _MESSAGES, _TASKS = 3, 8, 5
_LISTED_CHARS = 600


class Counts(TypedDict):
    """The fields in which a step, a validation or a score counts its failures by cause."""

    failures: dict[str, int]
    misses: dict[str, int]
    environment_failures: dict[str, int]


def count_failures(failed: Sequence[FailedRollout], unscored: int = 0) -> Counts:
    """Counts failures by cause. `unscored` is the number of rollouts that the judge left so."""

    def by_cause(*blames: Blame) -> dict[str, int]:
        return dict(Counter(f.cause.value for f in failed if f.blame in blames).most_common())

    judge = {"unscored": unscored} if unscored else {}
    return Counts(
        failures=by_cause(*Blame) | judge,
        misses=by_cause(Blame.MISS),
        environment_failures=by_cause(Blame.ENVIRONMENT) | judge,
    )


def other_failures(
    failures: dict[str, int], misses: dict[str, int], environment: dict[str, int]
) -> dict[str, int]:
    """The failures that are neither misses nor the environment's."""
    return dict(Counter(failures) - Counter(misses) - Counter(environment))


def describe_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{number} {cause}" for cause, number in counts.items())


def by_cause(failed: Iterable[FailedRollout]) -> list[list[FailedRollout]]:
    """The failures of each cause, the commonest cause first."""
    return _grouped(failed, lambda each: each.cause)


def failure_alarms(failed: Iterable[FailedRollout]) -> list[Alarm]:
    return [failure_alarm(alike) for alike in by_cause(failed)]


def explained(summary: str, failed: Iterable[FailedRollout]) -> str:
    """An error's message: the summary, and then a paragraph for each cause."""
    return "\n".join([summary, *map(str, failure_alarms(failed))])


def failure_alarm(failed: Sequence[FailedRollout]) -> Alarm:
    """The alarm for one cause: each distinct message with its count and tasks, then the advice."""
    cause, total = failed[0].cause, len(failed)
    named = ", ".join([each.id for each in failed[:_NAMED]] + ["..."] * (total > _NAMED))
    headline = f"{failure_headline(cause.value, total)} ({named})"
    crashed = cause is Cause.AGENT_ERROR and any(each.blame is Blame.MISS for each in failed)
    advice = _CRASH_ADVICE if crashed else _ADVICE[cause]
    kinds = _grouped(
        failed, lambda each: _COUNTS.sub("", each.error) if cause in _ALIKE else each.error
    )
    if len(kinds) == 1:
        # An error may quote a reply, whose lines must not pass for ours.
        quoted = failed[0].error.strip().replace("\n", "\n    ")
        text = f"{_sentence(quoted)}{_tasks(failed)} {advice}"
        return Alarm(cause.value, total, text, headline)
    lines = [
        f"  {len(alike)} x {_sentence(_one_line(alike[0].error))}{_tasks(alike)}"
        for alike in kinds[:_MESSAGES]
    ]
    if rest := kinds[_MESSAGES:]:
        lines.append(f"  {sum(map(len, rest))} more, with {len(rest)} other messages.")
    text = "\n".join([f"{len(kinds)} different errors.", *lines, f"  {advice}"])
    return Alarm(cause.value, total, text, headline)


def failure_headline(cause: str, count: int) -> str:
    return f"{count:,} rollout{'s' * (count > 1)} failed with {cause}"


def _grouped(
    failed: Iterable[FailedRollout], key: Callable[[FailedRollout], object]
) -> list[list[FailedRollout]]:
    groups = defaultdict(list)
    for each in failed:
        groups[key(each)].append(each)
    return sorted(groups.values(), key=len, reverse=True)


def _tasks(failed: Sequence[FailedRollout]) -> str:
    """Where their tasks were read, as in " (Tasks: tasks.csv, lines 3, 37.)"."""
    source = failed[0].task.source
    if not source:
        return ""
    places = sorted({each.task.place for each in failed})
    many, more = "s" * (len(places) > 1), len(places) - _TASKS
    numbers = ", ".join(map(str, places[:_TASKS])) + (f" and {more} more" if more > 0 else "")
    return f" (Task{many}: {source}{many} {numbers}.)"


def _one_line(error: str) -> str:
    line = " ".join(error.split())
    return line if len(line) <= _LISTED_CHARS else f"{line[:_LISTED_CHARS]} ..."


def _sentence(error: str) -> str:
    return f"{error.strip().removesuffix('.')}."
