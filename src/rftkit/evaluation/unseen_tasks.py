"""Finds which held-out tasks a run has in fact trained on or validated on, by what it stored."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rftkit.records import Task
from rftkit.store import Store
from rftkit.store.database import FILE_NAME
from rftkit.tasks import TaskSet
from rftkit.tasks.agents.replay import is_replay
from rftkit.tasks.splits import are_varied, canonical_json
from rftkit.transcripts.held_out import HeldOutPrompts
from rftkit.transcripts.saved import TRAINED_FILE, load_transcripts

_TRAINED_TRANSCRIPTS = (TRAINED_FILE, "tasks/replay-*-train.jsonl")
_VALIDATED_TRANSCRIPTS = "tasks/replay-*-validation.jsonl"
# A row's own number makes no other task of it. A table's index may have no name.
_IDENTIFIER = re.compile(r"(?i:(.*[ _-])?(id|uuid|index|idx|number|no)|unnamed.*)|.*[a-z]I[dD]|")
_NEARLY_ALL = 0.9


@dataclass
class RunHistory:
    """What a run's weights have met. It includes the run whose adapter they began from.

    It `lacks_transcripts` if the file of those that a warm start trained on is gone.
    """

    trained: list[Task] = field(default_factory=list)
    validated: list[Task] = field(default_factory=list)
    trained_files: list[Path] = field(default_factory=list)
    validated_files: list[Path] = field(default_factory=list)
    lacks_transcripts: bool = False
    checkpoints_validated: int = 0

    @classmethod
    def of(cls, run_dir: Path, root: Path) -> "RunHistory":
        history = cls()
        for folder, store in _lineage(run_dir, root):
            queries = store.queries()
            history.trained += map(store.task, queries.task_ids("train", "teacher"))
            history.validated += map(store.task, queries.task_ids("validation"))
            history.checkpoints_validated += len({each.policy_step for each in store.evals()})
            history.trained_files += [p for name in _TRAINED_TRANSCRIPTS for p in folder.glob(name)]
            history.validated_files += folder.glob(_VALIDATED_TRANSCRIPTS)
            warm_start = folder / TRAINED_FILE
            if any(step.supervised for step in store.steps()) and not warm_start.is_file():
                history.lacks_transcripts = True
        return history


def _lineage(run_dir: Path, root: Path) -> Iterator[tuple[Path, Store]]:
    pending, seen = [run_dir], set()
    while pending and (folder := pending.pop().resolve()) not in seen:
        seen.add(folder)
        with Store.read(folder) as store:
            yield folder, store
            adapter = store.run().get("identity", {}).get("train.init_adapter")
        if adapter:  # A checkpoint is RUN/checkpoints/STEP, to which `best` and `latest` lead.
            parents = (root / Path(adapter).expanduser()).resolve().parents[:2]
            pending = [each for each in parents if (each / FILE_NAME).is_file()][:1]


@dataclass(frozen=True)
class Unseen:
    """The distinct `tasks` that the real agent runs and that were not trained on.

    `validated` has the ids of those that the run validated on. `left_out` counts the others, by
    reasons that complete "tasks that".
    """

    tasks: list[Task]
    validated: set[str]
    left_out: Counter[str]


REPLAYED = "are replayed turns, which run no agent"
TRAINED = "were trained on"
REPEATED = "repeat another"


def unseen(held_out: Sequence[Task], tasks: TaskSet, history: RunHistory) -> Unseen:
    """Sorts `held_out`, which are among `tasks`."""
    real = _real(held_out)
    trained, validated = _real([*tasks.train, *history.trained]), _real(history.validated)
    key_of = _key_function(trained, real, tasks.prompt_column)
    trained_keys, validated_keys = set(map(key_of, trained)), set(map(key_of, validated))
    prompts = HeldOutPrompts(replace(tasks, validation=[], test=real))
    in_transcripts = _found_in(history.trained_files, prompts)
    left_out = Counter({REPLAYED: len(held_out) - len(real)})
    kept: dict[bytes, Task] = {}
    for task in real:
        key = key_of(task)
        if key in trained_keys or task.id in in_transcripts:
            left_out[TRAINED] += 1
        elif kept.setdefault(key, task) is not task:
            left_out[REPEATED] += 1
    chose = _found_in(history.validated_files, prompts)
    chose |= {task.id for key, task in kept.items() if key in validated_keys}
    return Unseen(list(kept.values()), chose, +left_out)


def _real(tasks: Sequence[Task]) -> list[Task]:
    return list({task.id: task for task in tasks if not is_replay(task)}.values())


def _found_in(paths: list[Path], prompts: HeldOutPrompts) -> set[str]:
    saved = (each for path in paths for each in load_transcripts(path))
    return {id_ for each in saved for id_ in prompts.tasks_in(each)}


def _key_function(trained: list[Task], held: list[Task], column: str) -> Callable[[Task], bytes]:
    """What makes two tasks the same: the prompt, unless a few prompts serve many tasks."""

    def by_prompt(task: Task) -> bytes:
        return _folded(task.row.get(column, task.row.get("prompt")))

    def by_columns(names: set[str]) -> Callable[[Task], bytes]:
        return lambda task: _folded({name: task.row.get(name) for name in names})

    # The held-out tasks have no say alone, or one task many times over would pass for many.
    prompts = list(map(by_prompt, trained))
    tells_apart = len(set(prompts)) > max(1, _NEARLY_ALL * len(prompts))
    if tells_apart or are_varied([*prompts, *map(by_prompt, held)]):
        return by_prompt
    # A column that only one side has, as one added to slice by, makes no task new.
    sides = [{name for task in side for name in task.row} for side in (trained, held) if side]
    shared = set.intersection(*sides) if sides else set()
    by_content = by_columns({name for name in shared if not _IDENTIFIER.fullmatch(name)})
    # Where rows differ in little but an identifier, that is the task, as an order's would be.
    is_the_task = len(set(map(by_content, trained))) < _NEARLY_ALL * len(
        {_folded(task.row) for task in trained}
    )
    return by_columns(shared) if is_the_task else by_content


def _folded(value: object) -> bytes:
    """The same for texts that differ only in case or spacing."""
    if isinstance(value, dict):
        value = {name: _folded(cell).decode() for name, cell in value.items()}
    return canonical_json(" ".join(value.casefold().split()) if isinstance(value, str) else value)
