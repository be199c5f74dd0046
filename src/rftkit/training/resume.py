"""Decides whether a run can go on under this config, and winds it back to its last step."""

from rftkit.backends import Checkpoints
from rftkit.errors import UsageError
from rftkit.store import Json, Store
from rftkit.tasks import TaskSet
from rftkit.training.config import Config


def identity(config: Config, tasks: TaskSet) -> Json:
    """What recorded rollouts and checkpoints depend on. Anything else may change on resuming."""
    fixed = {"seed", "group_size", "lora_rank", "lora_alpha", "init_adapter"}
    train = {f"train.{k}": v for k, v in config.train.model_dump(include=fixed).items()}
    return {"model": config.model, "tasks": tasks.fingerprint, **train}


def rewind(store: Store, wanted: Json) -> int:
    """The policy step to go on from, once any checkpoint that no step recorded is gone."""
    _refuse_changes(store, wanted)
    steps, checkpoints = store.steps(), Checkpoints(store.run_dir)
    last = steps[-1].policy_step if steps else 0
    if steps and checkpoints.steps():
        checkpoints.open(last)  # nothing is deleted from a run that cannot be read
    # The step that wrote a newer one is repeated from its rollouts. Step 0 comes from the config.
    checkpoints.keep_only(range(last + 1) if steps else ())
    return last


def _refuse_changes(store: Store, wanted: Json) -> None:
    recorded = store.run().get("identity")
    if not recorded or not any(r.rewards or not r.failure for r in store.rollouts()):
        return  # a run in which every rollout failed has nothing to protect
    changes = [
        "the tasks have changed"
        if key == "tasks"
        else f"{key} was {old!r} and is now {wanted[key]!r}"
        for key, old in recorded.items()
        if old != wanted[key]
    ]
    if changes:
        raise UsageError(
            f"{store.run_dir} holds a run that cannot go on, because {'; '.join(changes)}. "
            "Undo that, or start a new run with --run-dir. To begin from this run's weights, "
            f'set train.init_adapter = "{store.run_dir.absolute() / "best"}".'
        )
