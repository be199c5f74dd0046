"""Finds the columns of the tasks that the model can read in its prompt."""

import re
from collections.abc import Sequence
from itertools import islice
from statistics import fmean, median_low

from rftkit.chat.messages import content_text
from rftkit.records import Task
from rftkit.tasks.agents.answers import count_mentions
from rftkit.training.diagnostics.audit.policies import answer_cells
from rftkit.training.diagnostics.audit.trials import AuditTrial

ANSWER_NAME = re.compile(r"answer|label|expected|solution|gold|ground.?truth", re.IGNORECASE)
# A word of the answer is in some questions by chance.
_MOSTLY = 0.75
_TASKS_READ, _RIVALS = 100, 5


def visible_columns(trials: Sequence[AuditTrial], tasks: Sequence[Task], prompt: str) -> list[str]:
    """`trials` are one rollout for each of a few tasks, which show what the agent adds."""
    found = []
    for name in answer_cells(trials[0].task, prompt):
        in_files = [_cell_and_prompt(task, name, prompt) for task in tasks[:_TASKS_READ]]
        own = [_cell_and_prompt(each.task, name, prompt) for each in trials]
        # What the agent adds is judged apart, since so few tasks say nothing of the files.
        added = [
            (cell, first_prompt(trial).replace(asked, ""))
            for trial, (cell, asked) in zip(trials, own, strict=True)
        ]
        if _give_away(in_files) or _give_away(added):
            found.append(name)
    return found


def _give_away(pairs: list[tuple[str, str]]) -> bool:
    """Whether most prompts name their own cell more often than other tasks' prompts do.

    Worked examples and a list of the choices are in every prompt alike, and give nothing away.
    """

    def stands_out(cell: str, prompt: str) -> bool:
        others = islice((text for other, text in pairs if other != cell), _RIVALS)
        counts = [count_mentions(text, cell) for text in others]
        return bool(counts) and count_mentions(prompt, cell) > median_low(counts)

    return fmean(stands_out(*pair) for pair in pairs) >= _MOSTLY


def _cell_and_prompt(task: Task, name: str, prompt: str) -> tuple[str, str]:
    return answer_cells(task, prompt).get(name, ""), str(task.row.get(prompt))


def first_prompt(trial: AuditTrial) -> str:
    return "\n".join(map(content_text, trial.trajectory.turns[0].request["messages"]))
