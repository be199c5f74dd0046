"""Keeps a run from spending more on validation than on training."""

from collections.abc import Callable

from rftkit.config.schema import Config
from rftkit.records import Task
from rftkit.store import Store
from rftkit.tasks.splits import digest_of


async def validation_sample(
    tasks: list[Task], config: Config, store: Store, say: Callable[[str], None]
) -> list[Task]:
    """The validation tasks that the run runs. The rest stay held out, for `rftkit eval`.

    Its validations are compared with each other, so their size is fixed once there is one. A run
    that 0.2.0 began has no limit.
    """
    if not store.evals():
        await store.set_run(max_validation_tasks=config.eval.max_tasks)
    most = store.run().get("max_validation_tasks")
    if most is None or len(tasks) <= most:
        return tasks
    say(
        f"Validating on a random sample of {most:,} of the {len(tasks):,} validation tasks, by "
        f"train.seed = {config.train.seed}. To use more, raise eval.max_tasks in a new run."
    )
    # By each task's own id, so that a replay which loses some tasks keeps the others.
    ranked = sorted(tasks, key=lambda task: digest_of([config.train.seed, task.id]))
    chosen = {task.id for task in ranked[:most]}
    return [task for task in tasks if task.id in chosen]
