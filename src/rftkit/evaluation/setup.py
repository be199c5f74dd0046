"""What `rftkit eval` begins with: the run's checkpoint, the config's tasks, and their checks."""

import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from rftkit.backends.kinds import KINDS
from rftkit.config.loading import run_folder
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import UsageError
from rftkit.evaluation.checkpoint_snapshot import CheckpointSnapshot, checkpoint_snapshot
from rftkit.evaluation.measuring import Backends, Measurer
from rftkit.evaluation.unseen_tasks import RunHistory
from rftkit.files import private_folder
from rftkit.records import Json, Split, Task
from rftkit.rewards.judge.judge import Judge
from rftkit.rollouts.agent_identity import agent_identity
from rftkit.rollouts.agent_outputs import MEASURED, written_in_a_rollout
from rftkit.rollouts.services import Agent, judge_for
from rftkit.rollouts.task_loading import tasks_of
from rftkit.store import Store
from rftkit.store.ownership import LOCK_NAME, has_writer, sole_writer
from rftkit.tasks import TaskSet

_WORK = ".work-"


@dataclass(frozen=True)
class EvalOptions:
    """`limit` is the most tasks to run. With `fresh`, no stored rollout is used."""

    limit: int | None
    fresh: bool
    agent: Agent | None
    backends: Backends


@dataclass(frozen=True)
class Setup:
    """Without a run there is no `model`, and the `history` is empty."""

    config: Config
    options: EvalOptions
    run_dir: Path | None
    model: CheckpointSnapshot | None
    tasks: TaskSet
    history: RunHistory
    warnings: list[str]
    agent_identity: str
    kept_in: Path
    scratch: Path
    progress: Progress

    def measurer(self, tasks: list[Task], split: Split, timed: bool = False) -> Measurer:
        return Measurer(
            self.config,
            tasks,
            split,
            self.run_dir,
            self.kept_in,
            Path(tempfile.mkdtemp(dir=self.scratch)),
            self.progress,
            self.options.agent,
            self.options.backends,
            # Every model gets the prompts that the tuned one was trained on.
            self.model.requests if self.model else None,
            self.agent_identity,
            self.options.fresh,
            timed,
        )

    def judge(self, tasks: list[Task]) -> Judge | None:
        return judge_for(self.config, {task.id: task for task in tasks}.__getitem__)


@asynccontextmanager
async def set_up(
    config: Config, run_dir: Path | None, step: str, options: EvalOptions
) -> AsyncIterator[Setup]:
    recorded = _identity_of(run_dir, config)
    if run_dir:
        _require_adapters(run_dir, recorded, config)
    folder = run_dir or run_folder(config, None)
    identity = agent_identity(config, options.agent, written_in_a_rollout(folder))
    with (
        Progress() as progress,
        _folders(folder, progress) as (kept_in, scratch),
        checkpoint_snapshot(run_dir, step, scratch) if run_dir else nullcontext() as model,
    ):
        if not config.tasks.train and run_dir and (run_dir / "tasks").is_dir():
            shutil.copytree(run_dir / "tasks", scratch / "tasks")
        # The run's seed chose which tasks were held out.
        tasks = await tasks_of(config, scratch, recorded.get("train.seed", config.train.seed))
        warnings = list(tasks.warnings)
        if config.eval.samples > 1 and config.eval.temperature == 0:
            warnings.append(
                "At temperature 0 a task's samples are all alike. Pass --temperature 1."
            )
        for warning in warnings:
            progress.warn(warning)
        history = RunHistory.of(run_dir, config.root) if run_dir else RunHistory()
        yield Setup(
            config,
            options,
            run_dir,
            model,
            tasks,
            history,
            warnings,
            identity,
            kept_in,
            scratch,
            progress,
        )


@contextmanager
def _folders(run_dir: Path, progress: Progress) -> Iterator[tuple[Path, Path]]:
    """One to keep rollouts in, and one to work in, which a later command removes if we cannot."""
    kept_in = run_dir.absolute() / MEASURED
    with ExitStack() as stack:
        try:
            private_folder(kept_in)
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix=_WORK, dir=kept_in))
        except OSError as error:
            progress.warn(f"No rollout is kept, as {kept_in} cannot be written: {error.strerror}.")
            name = stack.enter_context(tempfile.TemporaryDirectory(prefix="rftkit-eval-"))
            kept_in = Path(name)
        stack.enter_context(sole_writer(Path(name)))
        for lock in kept_in.glob(f"{_WORK}*/{LOCK_NAME}"):
            if not has_writer(lock.parent):
                shutil.rmtree(lock.parent, ignore_errors=True)
        yield kept_in, Path(name)


def _identity_of(run_dir: Path | None, config: Config) -> Json:
    if run_dir is None:
        return {}
    with Store.read(run_dir) as store:
        recorded: Json = store.run().get("identity", {})
    if recorded.get("model", config.model) != config.model:
        raise UsageError(
            f"{run_dir} trained {recorded['model']}, but the config's model is {config.model}. "
            "Use the config that the run was trained with."
        )
    return recorded


def _require_adapters(run_dir: Path, recorded: Json, config: Config) -> None:
    trained_on = recorded.get("backend.kind", "embedded")
    if not KINDS[trained_on].capabilities.keeps_adapters:
        raise UsageError(
            f"{run_dir} was trained on {trained_on}, which keeps the weights at its service, so "
            f"there is no adapter here to measure. `rftkit show {run_dir}` has the run's "
            "validation results, from before the first step to after the last."
        )
    if not KINDS[config.backend.kind].capabilities.keeps_adapters:
        raise UsageError(
            f"The {config.backend.kind} backend cannot load the adapters in {run_dir}. "
            f'Measure them with backend.kind = "{trained_on}".'
        )
