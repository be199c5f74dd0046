"""One checkpoint of a run, taken out to be measured, exported or served."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rftkit.backends import Checkpoints
from rftkit.backends.checkpoints import DamagedCheckpoint
from rftkit.backends.integrity import ADAPTER_FILES, TEMPLATE_FILE
from rftkit.backends.stacked_adapter import mend_copy
from rftkit.config.prompts import recorded_options
from rftkit.errors import UsageError
from rftkit.evaluation.stages import StageGain, stage_gains
from rftkit.records import Eval, Json, Step
from rftkit.runtime.options import RequestOptions
from rftkit.store import Store

_ATTEMPTS = 3


@dataclass(frozen=True)
class CheckpointSnapshot:
    """A checkpoint, with what the run recorded about it.

    `adapter` is a private copy, since a run that is still training may delete its own.
    `steps` and `evals` are the run's, up to the last step that had these weights.
    `warm_start` is the run's record of its warm start.
    `stages` are what those that led to these weights added.
    """

    adapter: Path
    base_model: str
    rank: int
    alpha: int
    config: Json
    steps: list[Step]
    evals: list[Eval]
    requests: RequestOptions
    warm_start: Json
    run_dir: Path
    stages: list[StageGain]

    @property
    def step(self) -> int:
        return len(self.steps)

    @property
    def policy_step(self) -> int:
        return self.steps[-1].policy_step if self.steps else 0

    @property
    def embedded(self) -> bool:
        """Whether the embedded backend sampled the run's rollouts."""
        return bool(self.config["backend"]["kind"] == "embedded")


@contextmanager
def checkpoint_snapshot(
    run_dir: Path, which: str, within: Path | None = None
) -> Iterator[CheckpointSnapshot]:
    """Copies out a checkpoint: `which` is best, latest, or a step as training printed it."""
    with tempfile.TemporaryDirectory(prefix="rftkit-", dir=within) as scratch:
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                found = _take(run_dir, which, Path(scratch))
                break
            except (OSError, ValueError, KeyError) as error:
                # `best` and `latest` may have moved on just as we read them.
                if not attempts_left:
                    raise UsageError(f"Cannot read the checkpoint in {run_dir}: {error}") from None
        yield found


def _take(run_dir: Path, which: str, copy: Path) -> CheckpointSnapshot:
    with Store.read(run_dir) as store:
        # The link is read first, so that the steps below include the one that it names.
        linked = policy_step_at(run_dir / which) if which in ("best", "latest") else None
        record, steps, evals = store.run(), store.steps(), store.evals()
        config, warm_start = record.get("config"), record.get("warm_start", {})
        requests = recorded_options(store) if config else RequestOptions()
    checkpoints = Checkpoints(run_dir)
    policy_steps, on_disk = [0, *(step.policy_step for step in steps)], checkpoints.steps()
    kept = {str(step): policy for step, policy in enumerate(policy_steps) if policy in on_disk}
    if not (config and kept):
        raise UsageError(
            f"{run_dir} holds no checkpoint. Name a folder that `rftkit train` has trained in, "
            "with a backend that keeps its checkpoints there."
        )
    if (policy_step := kept.get(which, linked)) is None:
        raise UsageError(
            f"{run_dir} has no checkpoint for --step {which}. Choose best, latest or one of these: "
            f"{', '.join(kept)}. To keep more of a run's steps, set run.keep_every."
        )
    try:
        folder = checkpoints.open(policy_step, only=ADAPTER_FILES)
    except DamagedCheckpoint as error:
        if not checkpoints.path(policy_step).is_dir():
            raise OSError(error.problem) from None  # pruned just now
        whole = set(checkpoints.whole_adapters())
        others = ", ".join(step for step, policy in kept.items() if policy in whole)
        way_back = f", or choose a step that is whole with --step: {others}" * bool(others)
        raise UsageError(f"{error.problem} Put back a whole copy{way_back}.") from None
    for name in ADAPTER_FILES:
        shutil.copyfile(folder / name, copy / name)
    if (folder / TEMPLATE_FILE).is_file():
        shutil.copy(folder / TEMPLATE_FILE, copy)
    mend_copy(copy, config["model"], run_dir)
    shape = json.loads((copy / ADAPTER_FILES[0]).read_bytes())
    with Store.read(run_dir) as store:
        stages = stage_gains(store, policy_step)
    return CheckpointSnapshot(
        copy,
        # Unlike the config's, this name does not depend on where the config was.
        shape.get("base_model_name_or_path") or config["model"],
        shape["r"],
        shape["lora_alpha"],
        config,
        [step for step in steps if step.policy_step <= policy_step],
        [evaluation for evaluation in evals if evaluation.policy_step <= policy_step],
        requests,
        warm_start,
        run_dir,
        stages,
    )


def policy_step_at(link: Path) -> int | None:
    """The step that `best` or `latest` names. A copied run may have a folder for the link."""
    if not (link.is_symlink() or link.exists()):
        return None
    if link.is_symlink() and link.readlink().name.isdigit():
        return int(link.readlink().name)
    return int(json.loads((link / "rftkit.json").read_bytes())["policy_step"])
