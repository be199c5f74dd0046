"""What the gate does for a cascade: it chooses the threshold, and reads how calls were routed."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from rftkit.errors import UsageError
from rftkit.evaluation.gate import calibration
from rftkit.evaluation.gate.calibration import NEVER_KEPT, Target, Trial
from rftkit.evaluation.gate.cascade_report import SERVE_URL, WORTH_TRYING, CascadeResult
from rftkit.evaluation.gate.evidence import Evidence
from rftkit.evaluation.gate.pairing import Paired, paired
from rftkit.evaluation.gate.report import GateReport
from rftkit.evaluation.measuring import Measured
from rftkit.evaluation.scoring import task_means
from rftkit.evaluation.setup import Setup
from rftkit.evaluation.unseen_tasks import unseen
from rftkit.records import Task, Trajectory
from rftkit.rollouts.failures import describe_counts
from rftkit.rollouts.outside import OutsideModel
from rftkit.rollouts.outside.cascade import met_a_server_fault, routes_of
from rftkit.rollouts.outside.deployed import Deployed, require_logprobs
from rftkit.sdk.routing import route, rules

_MOST_FAULTS = 0.05
_WORTH_KEEPING = 0.2


async def with_threshold(
    report: GateReport,
    setup: Setup,
    evidence: Evidence,
    production: OutsideModel,
    deployed: Deployed | None,
) -> GateReport:
    """Runs each validation task twice. If no threshold will do, the report gets an obstacle."""
    assert setup.model is not None
    if deployed:
        require_logprobs(deployed)
    tasks = _calibration_tasks(setup)
    measurer = setup.measurer(tasks, "validation")
    setup.progress.say(f"To choose the threshold, running {len(tasks):,} validation tasks.")
    trusting = await measurer.candidate("small model first", setup.model, deployed, confidence=0)
    kept, handed_over = _counts(trusting)
    if not (kept or handed_over):
        raise UsageError(
            "None of the agent's calls was routed. A cascade needs an agent that has @rft_handler "
            "and calls its model through an adapter."
        )
    if obstacles := list(server_faults(trusting)):
        return replace(report, obstacles=obstacles)
    if kept:
        theirs = await measurer.outside(production)
        pairs = await paired(trusting, theirs, setup.config, setup.judge(tasks))
        target = _target(pairs, len(evidence.tasks), report.margin, evidence.risk)
        curve = calibration.curve_of(_trials(trusting, pairs, _routed_confidences), target)
        if chosen := calibration.chosen_from(curve):
            rows = calibration.rows_of(curve, chosen)
            return replace(report, cascade=CascadeResult(chosen.confidence, len(pairs.means), rows))
    obstacle = (
        "No reply of the small model could be kept on the validation tasks, so the test tasks "
        f"were not run. Its calls were handed over as: {describe_counts(handed_over)}."
    )
    return replace(report, obstacles=[obstacle])


def _calibration_tasks(setup: Setup) -> list[Task]:
    """A task that is also a test task must have no say in the threshold."""
    test = setup.tasks.test
    if not test:
        raise UsageError(
            "--cascade chooses its threshold on the validation tasks, so it needs others for its "
            "verdict. Set tasks.test to a file of tasks that were not trained on."
        )
    in_test = {task.id for task in test}
    found = unseen([*test, *setup.tasks.validation], setup.tasks, setup.history)
    if not (tasks := [task for task in found.tasks if task.id not in in_test]):
        raise UsageError(
            "--cascade needs validation tasks that the agent can run, to choose its threshold on. "
            "Set tasks.validation to a file of tasks that are neither trained on nor in tasks.test."
        )
    return tasks[: setup.options.limit or setup.config.eval.max_tasks]


def with_routes(report: GateReport, tuned: Measured, deployed: Deployed | None) -> GateReport:
    """Adds who answered a cascade's calls, and after a pass the variables that deploy it."""
    if report.cascade is None:
        return report
    variables = {}
    if report.verdict == "pass":
        variables[route.URL] = deployed.url if deployed else SERVE_URL
        if deployed and deployed.model:
            variables[route.MODEL] = deployed.model
        variables[route.CONFIDENCE] = f"{report.cascade.confidence:g}"
    kept, handed_over = _counts(tuned)
    cascade = replace(report.cascade, kept=kept, handed_over=handed_over, variables=variables)
    return replace(report, cascade=cascade)


def _counts(model: Measured) -> tuple[int, dict[str, int]]:
    """The calls that the small model kept, and the others by reason."""
    routes = (each for trajectory in model.samples.values() for each in routes_of(trajectory))
    reasons = Counter(each["handed_over"] for each in routes)
    return reasons.pop(None, 0), dict(reasons.most_common())


def server_faults(model: Measured) -> Iterator[str]:
    """With its server down a cascade is production, and would pass whatever the model is like."""
    faults = sum(map(met_a_server_fault, model.samples.values()))
    if faults > _MOST_FAULTS * len(model.samples):
        yield (
            f"The small model's server failed in {faults:,} rollouts, and production answered in "
            "its place. Mend it, and run the same command, which runs only those."
        )


def hint_for(tuned: Measured, pairs: Paired, margin: float, risk: float) -> str:
    """Whether a cascade looks worth trying, from the rollouts of a gate without one."""
    if not any(turn.logprobs for each in tuned.samples.values() for turn in each.turns):
        return "A cascade cannot be judged or run, since this server gives no logprobs."
    trials = _trials(tuned, pairs, _sampled_confidences)
    curve = calibration.curve_of(trials, _target(pairs, len(pairs.means), margin, risk))
    kept = max((each.kept for each in curve if each.difference >= -margin / 2), default=0)
    if kept < _WORTH_KEEPING:
        return (
            "A cascade does not look worth trying yet, since even the tuned model's surest replies "
            "are too often wrong."
        )
    return (
        f"{WORTH_TRYING}: the tuned model could keep its surest {kept:.0%} of the "
        "calls, leave the rest to production, and stay within the margin. To gate that, add "
        "--cascade."
    )


def _target(pairs: Paired, tasks: int, margin: float, risk: float) -> Target:
    return Target(tasks, margin, risk, pairs.widest, pairs.scale, pairs.threshold)


def _trials(
    model: Measured, pairs: Paired, confidences_of: Callable[[Trajectory], list[float | None]]
) -> list[Trial]:
    theirs = task_means(pairs.production)
    return [
        Trial(place[0], confidences_of(model.samples[place]), reward, theirs[place[0]])
        for place, reward in pairs.tuned.items()
        if place[0] in theirs
    ]


def _routed_confidences(trajectory: Trajectory) -> list[float | None]:
    return [None if each["handed_over"] else each["confidence"] for each in routes_of(trajectory)]


def _sampled_confidences(trajectory: Trajectory) -> list[float | None]:
    """Those of a rollout that the small model answered alone."""
    confidences: list[float | None] = []
    for turn in trajectory.turns:
        is_usable = turn.finish_reason != "length"
        is_offered = not rules.follows_a_tool_error(turn.request["messages"])
        is_kept = is_usable and is_offered
        confidences.append(rules.confidence_of(turn.logprobs) if is_kept else NEVER_KEPT)
    return confidences or [NEVER_KEPT]
