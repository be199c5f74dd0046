"""Chooses the tasks that may count in a gate, and the risk that its verdict may take on them."""

from collections import Counter
from dataclasses import dataclass

from rftkit.evaluation.gate.noninferiority import RISK
from rftkit.evaluation.gate.report import prompt_of
from rftkit.evaluation.gate.saved import saved_reports
from rftkit.evaluation.setup import Setup
from rftkit.evaluation.unseen_tasks import unseen
from rftkit.records import Split, Task

VALIDATED = "chose the checkpoint in validation"

_ADD_TASKS = (
    "Set tasks.test to a file of distinct tasks that were not trained on, 59 at the very least for "
    "a margin of 0.05."
)


@dataclass(frozen=True)
class Evidence:
    """The `tasks` that count. `obstacle` says why there are none.

    `candidates` counts the checkpoints that had a chance on them. The luckiest of several would
    pass too often, so they share the `risk` of a wrong pass.
    """

    split: Split
    tasks: list[Task]
    left_out: Counter[str]
    candidates: int = 1
    risk: float = RISK
    obstacle: str = ""


def evidence_for(setup: Setup) -> Evidence:
    split: Split = "test" if setup.tasks.test else "validation"
    held_out = setup.tasks.test or setup.tasks.validation
    found = unseen(held_out, setup.tasks, setup.history)
    tasks, left_out = found.tasks, found.left_out
    validated = setup.history.checkpoints_validated
    if split == "test" and validated > 1:
        tasks = [task for task in tasks if task.id not in found.validated]
        left_out += Counter({VALIDATED: len(found.tasks) - len(tasks)})
    if setup.history.lacks_transcripts:
        obstacle = (
            "The run's warm_start/trained.jsonl is gone, so it is not known which tasks were "
            "trained on. Put it back."
        )
        return Evidence(split, [], left_out, obstacle=obstacle)
    if not (tasks := tasks[: setup.options.limit]):
        return Evidence(split, [], left_out, obstacle=f"No held-out task counts. {_ADD_TASKS}")

    candidates = 1 + _others_gated(setup, tasks)
    may_have_stopped = False
    if any(task.id in found.validated for task in tasks):
        # A step that the user names was chosen with the same figures in view.
        candidates = max(candidates, validated)
        may_have_stopped = bool(setup.model and setup.model.config["train"].get("stop_at"))
    return Evidence(split, tasks, left_out, candidates, shared_risk(candidates, may_have_stopped))


def shared_risk(candidates: int, may_have_stopped: bool) -> float:
    """Bonferroni's share. A run that stops once it looks good has chosen its length as well.

    Then the nth checkpoint's share is 1 / (n (n + 1)), which adds up to 1 however many follow.
    """
    return RISK / (candidates * (candidates + 1) if may_have_stopped else candidates)


def _others_gated(setup: Setup, tasks: list[Task]) -> int:
    """How many of the run's other checkpoints a gate has already tried on some of these tasks."""
    assert setup.run_dir and setup.model
    prompts = set(map(prompt_of, tasks))
    tried = {
        report.policy_step
        for report in saved_reports(setup.run_dir).values()
        if any(each.prompt in prompts for each in report.tasks)
    }
    return len(tried - {setup.model.policy_step})
