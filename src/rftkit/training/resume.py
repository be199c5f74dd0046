"""Decides whether a run can go on under this config, and winds it back to its last step."""

from rftkit.backends import Checkpoints
from rftkit.backends.kinds import KINDS
from rftkit.errors import UsageError
from rftkit.rewards.groups import Rules
from rftkit.store import Json, Store
from rftkit.tasks import TaskSet
from rftkit.training.config import Config


def identity(config: Config, tasks: TaskSet) -> Json:
    """What recorded rollouts and checkpoints depend on. Anything else may change on resuming."""
    fixed = {"seed", "group_size", "lora_rank", "lora_alpha", "init_adapter"}
    train = {f"train.{k}": v for k, v in config.train.model_dump(include=fixed).items()}
    backend = KINDS[config.backend.kind].checkpoints
    return {"model": config.model, "tasks": tasks.fingerprint, "backend.kind": backend, **train}


def rewind(store: Store, config: Config, tasks: TaskSet) -> int:
    """The policy step to go on from, once any checkpoint that no step recorded is gone."""
    _refuse_changes(store, identity(config, tasks), config.rules)
    steps, checkpoints = store.steps(), Checkpoints(store.run_dir)
    last = steps[-1].policy_step if steps else 0
    found = checkpoints.steps()
    if found and found[-1] > last + 1:
        raise UsageError(
            f"{store.run_dir} has recorded {last} updates, but holds the checkpoint "
            f"{checkpoints.path(found[-1])}. Put back the store.db that goes with it, or start a "
            "new run with --run-dir and name that checkpoint as train.init_adapter."
        )
    if not steps:
        _check_init_adapter(config)
    elif found:
        checkpoints.open(last)  # nothing is deleted from a run that cannot be read
    # The step that wrote a newer one is repeated from its rollouts. Step 0 comes from the config.
    checkpoints.keep_only(range(last + 1) if steps else ())
    return last


def _check_init_adapter(config: Config) -> None:
    """Spares the wait for the model. Whether the adapter fits it is for the backend to say."""
    folder = config.path(config.train.init_adapter)
    if folder and not (folder / "adapter_config.json").is_file():
        problem = "has no adapter_config.json" if folder.is_dir() else "is not a folder"
        raise UsageError(
            f"train.init_adapter names {folder}, which {problem}. Name a PEFT adapter's folder, "
            "such as `best` or `latest` in an earlier run."
        )


def _has_results(store: Store, rules: Rules) -> bool:
    """A run in which every rollout failed has nothing to protect, unless a failure is a lesson."""
    return bool(store.steps()) or any(
        r.rewards or not r.failure or rules.counts(store.trajectory(r.id)) for r in store.rollouts()
    )


def _refuse_changes(store: Store, wanted: Json, rules: Rules) -> None:
    recorded = store.run().get("identity")
    if not recorded or not _has_results(store, rules):
        return
    changes = [
        "the tasks have changed"
        if key == "tasks"
        else f"{key} was {old!r} and is now {wanted[key]!r}"
        for key, old in recorded.items()
        if old != wanted[key]
    ]
    if changes:
        adapter = f'set train.init_adapter = "{store.run_dir.absolute() / "best"}".'
        kinds = (each.get("backend.kind", "embedded") for each in (recorded, wanted))
        portable = all(KINDS[kind].keeps_adapters for kind in kinds)
        raise UsageError(
            f"{store.run_dir} holds a run that cannot go on, because {'; '.join(changes)}. "
            "Undo that, or start a new run with --run-dir."
            + (f" To begin from this run's weights, {adapter}" if portable else "")
        )
