"""Each group's task, and the run's length. Both follow from the config alone."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache

from rftkit.config.schema import DEFAULT_STEPS, TrainSettings
from rftkit.records import Task


class Schedule:
    """The order of the tasks, shuffled for each epoch, and how many steps they fill."""

    def __init__(self, tasks: Sequence[Task], settings: TrainSettings) -> None:
        self._tasks, self._settings = tasks, settings
        self.groups = settings.epochs * len(tasks) if settings.epochs else None
        self._order = lru_cache(maxsize=2)(self._shuffled)

    def task(self, group: int) -> Task:
        epoch, position = divmod(group, len(self._tasks))
        return self._order(epoch)[position]

    def tasks_from(self, group: int) -> Iterator[Task]:
        """This group's task and those after it, until each task has come at least once."""
        return map(self.task, range(group, group + 2 * len(self._tasks)))

    def includes(self, group: int) -> bool:
        return self.groups is None or group < self.groups

    def steps_left(self, steps_done: int, groups_done: int) -> int:
        if self.groups is not None:
            return max(0, math.ceil((self.groups - groups_done) / self._settings.groups_per_step))
        steps = DEFAULT_STEPS if self._settings.steps is None else self._settings.steps
        return max(0, steps - steps_done)

    def _shuffled(self, epoch: int) -> list[Task]:
        return random.Random(f"{self._settings.seed}/{epoch}").sample(self._tasks, len(self._tasks))
