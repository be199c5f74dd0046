"""The tasks of `tasks.transcripts`: one for each reply of a good transcript."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from rftkit.chat.messages import content_text
from rftkit.errors import UsageError
from rftkit.records import Json, Task, Transcript
from rftkit.tasks import TaskSet, TaskSettings, read_rows
from rftkit.tasks.replay import RECORDED
from rftkit.tasks.splits import digest_of, hold_out
from rftkit.tasks.taskset import with_ids
from rftkit.transcripts.formats import save_transcripts
from rftkit.transcripts.held_out import HeldOutPrompts
from rftkit.transcripts.passing import RewardFilter
from rftkit.transcripts.sources import read_transcripts

_VALIDATION_FRACTION = 0.1
_CHOOSING = {"transcripts", "min_reward", "require_reward", "validation", "validation_fraction"}


def load_replay_tasks(
    settings: TaskSettings, root: Path, run_dir: Path, seed: int, success_threshold: float
) -> TaskSet:
    """The transcripts are saved in the run, which goes on with those as more calls are captured."""
    tasks = _from_files(settings, root)
    # Other settings would choose others. They get other files, so that undoing a change works.
    name = f"replay-{digest_of([settings.model_dump(include=_CHOOSING), seed])}"
    paths = [run_dir / "tasks" / f"{name}-{split}.jsonl" for split in ("validation", "train")]
    warnings, sides = list(tasks.warnings), list[list[Transcript]]()
    if paths[-1].exists():
        for path in paths:
            is_empty = path.exists() and not path.stat().st_size
            sides.append([] if is_empty else list(read_transcripts(str(path), warnings.append)))
    else:
        good = _good(settings, root, tasks, success_threshold, warnings)
        fraction = settings.validation_fraction
        if fraction is None:
            fraction = 0 if settings.validation else _VALIDATION_FRACTION
        sides = _split(good, fraction, seed)
        for path, side in zip(paths, sides, strict=True):
            save_transcripts(path, side)
    held, train = map(_turns, sides, paths)
    validation = held + tasks.validation
    fingerprint = digest_of([len(train), [task.id for task in train + validation]])
    return replace(
        tasks, train=train, validation=validation, warnings=warnings, fingerprint=fingerprint
    )


def _from_files(settings: TaskSettings, root: Path) -> TaskSet:
    """The validation and test tasks that are named, which the real agent runs."""
    named = {"validation": settings.validation, "test": settings.test}
    options = {"prompt_column": settings.prompt_column, "encoding": settings.encoding}
    read = {s: read_rows(file, root=root, split=s, **options) for s, file in named.items() if file}
    validation, test = (with_ids([read[split]]) if split in read else [] for split in named)
    warnings = [warning for rows in read.values() for warning in rows.warnings]
    problems = [problem for rows in read.values() for problem in rows.problems]
    column = next((rows.prompt_column for rows in read.values()), "prompt")
    return TaskSet([], validation, warnings, problems, "", column, test)


def _good(
    settings: TaskSettings, root: Path, tasks: TaskSet, threshold: float, warnings: list[str]
) -> list[Transcript]:
    least = threshold if settings.min_reward is None else settings.min_reward
    passing = RewardFilter("tasks", least, settings.require_reward)
    read = read_transcripts(str(settings.transcripts), warnings.append, root)
    passed = list(filter(passing.passes, read))
    good = HeldOutPrompts(tasks, (_asked(each, 1) for each in passed)).without(passed)
    left_out = passing.left_out()
    if shared := len(passed) - len(good):
        left_out.append(f"{shared:,} with a validation or test task's prompt")
    said = f"Left out of the replay: {', '.join(left_out)}." if left_out else ""
    if not good:
        raise UsageError(f"No transcript of {settings.transcripts} is left to replay. {said}")
    warnings += filter(None, [said, passing.notice()])
    return good


def _split(transcripts: list[Transcript], fraction: float, seed: int) -> list[list[Transcript]]:
    """Validation's and training's. Those that begin alike, as a chat's calls do, stay together."""
    # A call with a sub-agent gives several transcripts, which go where its first one does.
    first: dict[str, Transcript] = {}
    leaders = [first.setdefault(each.source, each) for each in transcripts]
    rows = [{"prompt": _asked(each, 1), "start": _asked(each, 2)} for each in leaders]
    try:
        held = hold_out(rows, "prompt", fraction, seed) if fraction else set()
    except UsageError:
        raise UsageError(
            "The transcripts all begin alike, so none can be held out. Add others, or set "
            "tasks.validation_fraction = 0."
        ) from None
    return [
        [each for n, each in enumerate(transcripts) if (n in held) == side]
        for side in (True, False)
    ]


def _asked(transcript: Transcript, count: int) -> str:
    return "\n".join([content_text(m) for m in transcript.messages if m["role"] == "user"][:count])


def _turns(transcripts: list[Transcript], path: Path) -> list[Task]:
    tasks, copies = [], Counter[str]()
    for line, transcript in enumerate(transcripts, 1):
        plain = [{k: v for k, v in each.items() if k != "weight"} for each in transcript.messages]
        name = digest_of([plain, transcript.tools, transcript.options, transcript.replies])
        copies[name] += 1
        for at in transcript.replies:
            row: Json = {
                "prompt": _asked(transcript, 1),
                "transcript": transcript.id,
                "kind": "call" if plain[at].get("tool_calls") else "text",
                "messages": plain[:at],
                "tools": transcript.tools,
                "options": transcript.options,
                RECORDED: plain[at],
            }
            tasks.append(Task(f"{name}-{copies[name]}-{at}", row, f"{path}, line", line))
    return tasks
