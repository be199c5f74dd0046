"""After a gate fails: where the gap is, and what to try."""

import random
from collections.abc import Iterator
from statistics import fmean

from rftkit.errors import RunError
from rftkit.evaluation.gate.report import Fit, GateReport
from rftkit.evaluation.measuring import Measured
from rftkit.evaluation.scoring import comparing, outcomes_of, passes_of, task_means
from rftkit.evaluation.setup import Setup
from rftkit.evaluation.statistics import Estimate, rate_of
from rftkit.records import Cause
from rftkit.tasks.agents.replay import is_replay

_TRAINED_TASKS = 50
_MOST_SLICES = 3
_ADVICE_FOR_MISSES = {
    Cause.PROMPT_TOO_LONG: "had a prompt that did not fit. Choose a model with a longer context.",
    Cause.CONTEXT_OVERFLOW: "outgrew the model's context. Shorten tool results, or lengthen that.",
    Cause.OUT_OF_TOKENS: "were cut off. Raise sampling.max_tokens, and train again.",
    Cause.BAD_REQUEST: "sent something that the small model cannot take, as the warning says.",
    Cause.AGENT_ERROR: "made the agent raise. Train on more such tasks, or have it handle them.",
}


async def fit_of(setup: Setup, held_out: Measured, threshold: float) -> Fit | None:
    """Runs the tuned model on some tasks that it was trained on, if the real agent ran any."""
    trained = [task for task in setup.history.trained if not is_replay(task)]
    if not (trained and setup.model):
        return None
    count = min(len(trained), _TRAINED_TASKS, setup.options.limit or _TRAINED_TASKS)
    setup.progress.say(f"To find the gap, running {count} of the tasks that were trained on.")
    measurer = setup.measurer(random.Random(0).sample(trained, count), "train")
    try:
        seen = await measurer.checkpoint("trained on", setup.model)
    except RunError as error:  # The verdict stands without it.
        setup.progress.warn(str(error))
        return None
    trained_on, unseen = (_success(each, setup, threshold) for each in (seen, held_out))
    return Fit(trained_on, unseen) if trained_on and unseen else None


def _success(model: Measured, setup: Setup, threshold: float) -> Estimate | None:
    outcomes = outcomes_of(model.samples, 0, comparing(setup.config.rules), threshold)
    return rate_of(list(task_means(passes_of(outcomes)).values()))


def advice_for(report: GateReport, has_warm_start: bool) -> list[str]:
    """Sentences, the most particular first."""
    return [*_on_misses(report), *_on_slices(report), _on_fit(report, has_warm_start)]


def _on_misses(report: GateReport) -> Iterator[str]:
    misses = report.tuned.misses if report.tuned else {}
    for cause, count in misses.items():
        yield f"{count:,} of the tuned model's rollouts {_ADVICE_FOR_MISSES[Cause(cause)]}"


def _on_slices(report: GateReport) -> Iterator[str]:
    """Names the slices that are behind beyond noise, and further than the tasks are on average."""
    overall = report.difference.mean if report.difference else 0
    behind = [
        (each.difference.mean * each.tasks, each)
        for each in report.slices
        if each.difference and (each.difference.high or 0) < 0 and each.difference.mean < overall
    ]
    for _, each in sorted(behind, key=lambda pair: pair[0])[:_MOST_SLICES]:
        yield (
            f"The gap is wide where {each.label}, with {each.tuned:.3f} against "
            f"{each.production:.3f}. Add training tasks of that kind."
        )


def _on_fit(report: GateReport, has_warm_start: bool) -> str:
    teach = "add transcripts or tasks" if has_warm_start else 'set warm_start.model = "production"'
    learn_more = f"Train for more steps, {teach}, or choose a larger model."
    if (fit := report.fit) is None:
        return learn_more
    figures = (
        f"The tuned model solves {_rate(fit.trained_on)} of the tasks that it was trained on, and "
        f"{_rate(fit.held_out)} of those held out."
    )
    goal = report.production and report.production.success
    is_learned = fit.trained_on.mean >= fmean([fit.held_out.mean, goal or 1])
    if not is_learned:
        return f"{figures} It has yet to learn even the former. {learn_more}"
    if (fit.trained_on.low or 0) > fit.held_out.mean:
        return (
            f"{figures} What it learned does not carry over, so add more tasks, and more varied "
            "ones, before more steps."
        )
    return f"{figures} It was trained on too few to tell whether that carries over, so add more."


def _rate(estimate: Estimate) -> str:
    return f"{estimate.mean:.0%} ({estimate.low:.0%} to {estimate.high:.0%})"
