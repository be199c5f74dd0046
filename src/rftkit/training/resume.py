"""Decides whether a run can go on under this config, and winds it back to its last step."""

from rftkit.backends import Checkpoints
from rftkit.backends.checkpoints import DamagedCheckpoint
from rftkit.backends.integrity import ADAPTER_FILES, MANIFEST, damage
from rftkit.backends.kinds import KINDS
from rftkit.config.prompts import request_options
from rftkit.config.schema import Config, ModelOptions
from rftkit.errors import UsageError
from rftkit.records import Json
from rftkit.rewards.rules import RewardRules
from rftkit.rollouts.reuse import reusable
from rftkit.runtime.options import PROMPT_FORMAT, RequestOptions
from rftkit.store import Store
from rftkit.store.run_status import best_kept
from rftkit.tasks import TaskSet


def _named(options: ModelOptions) -> Json:
    return {f"model_options.{key}": value for key, value in options.model_dump().items()}


def identity(config: Config, tasks: TaskSet) -> Json:
    """What recorded rollouts and checkpoints depend on. Anything else may change on resuming."""
    fixed = {"seed", "group_size", "lora_rank", "lora_alpha", "init_adapter"}
    train = {f"train.{k}": v for k, v in config.train.model_dump(include=fixed).items()}
    backend = KINDS[config.backend.kind].checkpoints
    model = {"model": config.model, **_named(config.model_options)}
    return {**model, "tasks": tasks.fingerprint, "backend.kind": backend, **train}


def rewind(store: Store, config: Config, tasks: TaskSet) -> int:
    """The policy step to go on from, once any checkpoint that no step recorded is gone."""
    _refuse_changes(store, identity(config, tasks), config.rules)
    steps, checkpoints = store.steps(), Checkpoints(store.run_dir)
    last = steps[-1].policy_step if steps else 0
    found = checkpoints.steps()
    if found and found[-1] > last + ("identity" in store.run()):
        raise UsageError(
            f"{store.run_dir} has recorded {last} updates, but holds the checkpoint "
            f"{checkpoints.path(found[-1])}. Put back the store.db that goes with it, or start a "
            "new run with --run-dir and name that checkpoint as train.init_adapter."
        )
    if not steps:
        _check_init_adapter(config)
    elif found:
        # Nothing is deleted from a run that cannot be read, or from its mirror.
        checkpoints.open(last)
        if (best := best_kept(store.evals(), found, last)) != last:
            _check_best(checkpoints, best)
    # The step that wrote a newer one is repeated from its rollouts. Step 0 comes from the config.
    checkpoints.keep_only(range(last + 1) if steps else ())
    return last


def _check_best(checkpoints: Checkpoints, step: int) -> None:
    try:
        checkpoints.open(step)
    except DamagedCheckpoint as error:
        raise UsageError(
            f"{error.problem} It is the run's best checkpoint. Put back a whole copy, or move "
            f"{checkpoints.path(step)} out of the run's folder to go on without it."
        ) from None


def run_prompts(store: Store, config: Config) -> tuple[int, RequestOptions]:
    """The version of the prompts that the run began with, and its options. 0.1.0 recorded none."""
    record, tables = store.run(), config.model_dump(mode="json")
    has_begun = "identity" in record and _has_results(store, config.rules)
    version = record.get("prompt_format", 1) if has_begun else PROMPT_FORMAT
    return version, request_options(tables, version, store if has_begun else None)


def _check_init_adapter(config: Config) -> None:
    """Refuses a missing or damaged adapter before the model loads. The backend checks its fit."""
    folder = config.path(config.train.init_adapter)
    if folder and not (folder / "adapter_config.json").is_file():
        problem = "has no adapter_config.json" if folder.is_dir() else "is not a folder"
        raise UsageError(
            f"train.init_adapter names {folder}, which {problem}. Name a PEFT adapter's folder, "
            "such as `best` or `latest` in an earlier run."
        )
    is_ours = folder and (folder / MANIFEST).is_file()
    if folder and is_ours and (found := damage(folder, ADAPTER_FILES)):
        raise UsageError(f"{found} Name another checkpoint as train.init_adapter.")


def _has_results(store: Store, rules: RewardRules) -> bool:
    """Whether the run has anything to protect: a step, a reward or a miss yet to be trained."""
    is_reusable = reusable(store, rules)
    return bool(store.steps()) or any(
        r.rewards or not r.failure or is_reusable(store.trajectory(r.id)) for r in store.rollouts()
    )


def _refuse_changes(store: Store, wanted: Json, rules: RewardRules) -> None:
    recorded = store.run().get("identity")
    if not recorded or not _has_results(store, rules):
        return
    changes = [
        "the tasks have changed"
        if key == "tasks"
        else f"{key} was {old!r} and is now {wanted[key]!r}"
        for key, old in {**_named(ModelOptions()), **recorded}.items()
        if old != wanted[key]
    ]
    if changes:
        adapter = f'set train.init_adapter = "{store.run_dir.absolute() / "best"}".'
        kinds = (each.get("backend.kind", "embedded") for each in (recorded, wanted))
        portable = all(KINDS[kind].capabilities.keeps_adapters for kind in kinds)
        raise UsageError(
            f"{store.run_dir} holds a run that cannot go on, because {'; '.join(changes)}. "
            "Undo that, or start a new run with --run-dir."
            + (f" To begin from this run's weights, {adapter}" if portable else "")
        )
