"""The tasks of `tasks.transcripts`: one for each reply of a good transcript."""

from collections import Counter
from dataclasses import replace
from itertools import compress
from pathlib import Path

from rftkit.chat.messages import content_text
from rftkit.errors import UsageError
from rftkit.records import Json, Task, Transcript
from rftkit.tasks import TaskSet, TaskSettings, read_rows
from rftkit.tasks.agents.replay import RECORDED, can_check
from rftkit.tasks.settings import MAX_TRANSCRIPTS
from rftkit.tasks.splits import digest_of, hold_out
from rftkit.tasks.taskset import with_ids
from rftkit.transcripts.choosing import Chooser, Criteria, as_chosen_now
from rftkit.transcripts.held_out import HeldOutPrompts
from rftkit.transcripts.saved import load_transcripts, save_transcripts
from rftkit.transcripts.withdrawals import Withdrawals, call_of, describe_withdrawn

_VALIDATION_FRACTION = 0.1
_CHOOSING_IF_SET = {"unrated_from", "group", "reward_from"}
_CHOOSING = {"transcripts", "min_reward", "require_reward", "validation", "validation_fraction"}


def load_replay_tasks(
    settings: TaskSettings,
    root: Path,
    run_dir: Path,
    seed: int,
    least: float | None,
    has_judge: bool,
) -> TaskSet:
    """The transcripts are saved in the run, which goes on with those as more calls are captured.

    `least` is the reward that a transcript needs, if the user has set one.
    """
    tasks = _from_files(settings, root)
    warnings = list(tasks.warnings)
    paths = _paths(settings, run_dir, seed)
    is_saved = paths[-1].exists()
    if is_saved:
        sides = list(map(load_transcripts, paths))
    else:
        criteria = Criteria("tasks", settings, least, seed)
        sides = _split(_good(settings, root, tasks, criteria, has_judge, warnings), settings, seed)
        for path, side in zip(paths, sides, strict=True):
            save_transcripts(path, side)
    held, train = map(_turns, sides, paths)
    # Of all that was saved, so that a run can go on after some of it has been withdrawn.
    fingerprint = digest_of([len(train), [task.id for task in train + held + tasks.validation]])
    if is_saved:
        source = str(settings.transcripts)
        saved = [each for side in sides for each in side]
        withdrawn = Withdrawals(source, root, least).among(each.id for each in saved)
        if withdrawn:
            warnings.append(describe_withdrawn(len(withdrawn), source))
        allowed = _still_good(saved, tasks, withdrawn)
        train = list(compress(train, allowed[len(held) :]))
        held = list(compress(held, allowed))
    if not has_judge:
        held = [task for task in held if can_check(task.row[RECORDED])]
        train = [task for task in train if can_check(task.row[RECORDED])]
    validation = held + tasks.validation
    return replace(
        tasks, train=train, validation=validation, warnings=warnings, fingerprint=fingerprint
    )


def forget_replay_tasks(run_dir: Path) -> None:
    """Delete what was saved for a run that never began, so that it chooses afresh."""
    for path in run_dir.glob("tasks/replay-*.jsonl"):
        path.unlink()


def _paths(settings: TaskSettings, run_dir: Path, seed: int) -> list[Path]:
    """Other settings would choose others. They get other files, so that undoing a change works."""
    choosing = settings.model_dump(include=_CHOOSING)
    choosing |= settings.model_dump(include=_CHOOSING_IF_SET, exclude_none=True)
    if settings.max_transcripts != MAX_TRANSCRIPTS:
        choosing["max_transcripts"] = settings.max_transcripts
    name = f"replay-{digest_of([choosing, seed])}"
    return [run_dir / "tasks" / f"{name}-{split}.jsonl" for split in ("validation", "train")]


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
    settings: TaskSettings,
    root: Path,
    tasks: TaskSet,
    criteria: Criteria,
    has_judge: bool,
    warnings: list[str],
) -> list[Transcript]:
    chooser = Chooser(criteria, warnings.append)
    passed = chooser.read(str(settings.transcripts), root)
    good = chooser.usable(passed, HeldOutPrompts(tasks, (_asked(each, 1) for each in passed)))
    said = [chooser.describe("Left out of the replay")]
    if not has_judge:
        checks = [[can_check(each.messages[at]) for at in each.replies] for each in good]
        good = [each for each, own in zip(good, checks, strict=True) if any(own)]
        if prose := sum(own.count(False) for own in checks):
            said.append(
                f"{prose:,} of {sum(map(len, checks)):,} replies are prose, which only a judge can "
                "check. To replay them, add a [judge]."
            )
    if not good:
        reasons = " ".join(filter(None, said))
        raise UsageError(f"No transcript of {settings.transcripts} is left to replay. {reasons}")
    warnings += filter(None, [chooser.models, *said])
    return good


def _still_good(saved: list[Transcript], tasks: TaskSet, withdrawn: set[str]) -> list[bool]:
    """For each saved reply, whether it would be chosen now."""
    held_out = HeldOutPrompts(tasks, (_asked(each, 1) for each in saved))
    return [
        before.id not in withdrawn and now.messages[at].get("weight") != 0
        for before, now in zip(saved, as_chosen_now(saved, held_out), strict=True)
        for at in before.replies
    ]


def _split(
    transcripts: list[Transcript], settings: TaskSettings, seed: int
) -> list[list[Transcript]]:
    """Validation's and training's. Those that begin alike, as a chat's calls do, stay together."""
    fraction = settings.validation_fraction
    if fraction is None:
        fraction = 0 if settings.validation else _VALIDATION_FRACTION
    # A call with a sub-agent gives several transcripts, which go where its first one does.
    first: dict[tuple[str, str], Transcript] = {}
    leaders = [first.setdefault((each.source, call_of(each.id)), each) for each in transcripts]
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
