"""Splits a gate's tasks by the values of a column, to show where the two models differ."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rftkit.errors import UsageError
from rftkit.evaluation.gate.noninferiority import interval
from rftkit.evaluation.gate.pairing import Paired
from rftkit.evaluation.gate.report import Slice, cell_text
from rftkit.records import Task

_MOST_SLICES = 50
_MOST_KINDS = 12
_FEWEST_TASKS_OF_A_KIND = 5
_MOST_COLUMNS = 3


def check_columns(columns: Sequence[str], tasks: Sequence[Task]) -> None:
    for column in columns:
        if not any(column in task.row for task in tasks):
            names = ", ".join(list(tasks[0].row)[:20])
            raise UsageError(f"--by {column}: the tasks have no such column, only {names}.")
        if (count := _kinds(column, tasks)) > _MOST_SLICES:
            raise UsageError(
                f"--by {column} would make {count:,} slices, and the most is {_MOST_SLICES}. "
                "Choose a column that sorts the tasks into kinds."
            )


def columns_of_kinds(tasks: Sequence[Task]) -> list[str]:
    """The first columns that sort the tasks into a few kinds, for when the user named none."""
    most = min(_MOST_KINDS, len(tasks) // _FEWEST_TASKS_OF_A_KIND)
    return [column for column in tasks[0].row if 1 < _kinds(column, tasks) <= most][:_MOST_COLUMNS]


def slices_by(column: str, tasks: Sequence[Task], pairs: Paired) -> list[Slice]:
    means, differences = pairs.means, pairs.differences
    grouped = defaultdict(list)
    for number in means:
        grouped[cell_text(tasks[number].row.get(column))].append(number)
    return [
        Slice(
            column,
            value,
            tasks=len(numbers),
            tuned=fmean(means[number][0] for number in numbers),
            production=fmean(means[number][1] for number in numbers),
            difference=interval([differences[number] for number in numbers], pairs.widest),
        )
        for value, numbers in sorted(grouped.items())
    ]


def _kinds(column: str, tasks: Sequence[Task]) -> int:
    return len({cell_text(task.row.get(column)) for task in tasks})
