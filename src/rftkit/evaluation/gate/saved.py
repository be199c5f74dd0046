"""A run's gate reports on disk, each in a folder with a store of both models' rollouts."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec

from rftkit.concurrency import all_of
from rftkit.errors import UsageError
from rftkit.evaluation.gate.pairing import Paired
from rftkit.evaluation.gate.report import FORMAT, GateReport
from rftkit.evaluation.scoring import Place, Samples
from rftkit.files import replacing
from rftkit.records import RolloutRecord, Slot, Task, Trajectory
from rftkit.rewards.rules import RewardRules
from rftkit.rollouts.outside.deployed import ENDPOINT
from rftkit.sdk.payload import CASCADE
from rftkit.store import Store

FOLDER = "gates"
_REPORT_FILE = "report.json"


class _Versioned(msgspec.Struct):
    format: int = 1


@dataclass(frozen=True)
class Unreadable:
    """Stands for a report that is damaged, or that `is_newer` than this rftkit."""

    reason: str
    is_newer: bool = False


async def save_report(
    report: GateReport,
    tasks: Sequence[Task],
    models: Iterable[Samples],
    pairs: Paired | None,
    rules: RewardRules,
    run_dir: Path,
) -> Path:
    def placed(place: Place, trajectory: Trajectory) -> Trajectory:
        """A stored rollout may have been run for another gate, at another position."""
        slot = Slot(tasks[place[0]].id, report.split, report.step, *place)
        return Trajectory(replace(trajectory.rollout, slot=slot), trajectory.turns)

    stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(report.made_at))
    folder = run_dir / FOLDER / f"{stamp}-{int(report.made_at % 1 * 1000):03d}"
    with Store.open(folder) as store:
        await store.add_tasks(tasks)
        recorder = store.recorder()
        for samples in models:
            await all_of(recorder.add_trajectory(placed(*each)) for each in samples.items())
        if pairs:
            await store.set_run(rules=asdict(rules), success_threshold=pairs.threshold)
            await all_of(store.add_score(id_, None, said) for id_, said in pairs.verdicts.items())
    # Last, since a folder without it holds no report.
    with replacing(folder / _REPORT_FILE) as file:
        file.write(msgspec.json.encode(report))
    return folder


def report_files(run_dir: Path) -> dict[str, Path]:
    """A run's reports by their folders' names, oldest first."""
    return {path.parent.name: path for path in sorted(run_dir.glob(f"{FOLDER}/*/{_REPORT_FILE}"))}


def read_report(path: Path) -> GateReport | Unreadable:
    try:
        text = path.read_bytes()
        if msgspec.json.decode(text, type=_Versioned).format > FORMAT:
            return Unreadable(f"{path} was written by a newer rftkit. Upgrade this one.", True)
        return msgspec.json.decode(text, type=GateReport)
    except (OSError, UnicodeError, msgspec.MsgspecError) as error:
        return Unreadable(f"{path} cannot be read: {error}.")


def read_reports(run_dir: Path) -> dict[str, GateReport | Unreadable]:
    """Raises `UsageError` if one is of a newer format."""
    reports = {name: read_report(path) for name, path in report_files(run_dir).items()}
    for each in reports.values():
        if isinstance(each, Unreadable) and each.is_newer:
            raise UsageError(each.reason)
    return reports


def saved_reports(run_dir: Path) -> dict[str, GateReport]:
    """Those that are not damaged."""
    reports = read_reports(run_dir).items()
    return {name: each for name, each in reports if isinstance(each, GateReport)}


def latest_report(run_dir: Path, policy_step: int) -> GateReport | None:
    """The latest on these weights. None if a later one is damaged, since that may overrule it."""
    for each in reversed(read_reports(run_dir).values()):
        if isinstance(each, Unreadable):
            break
        if each.policy_step == policy_step:
            return each
    return None


def is_productions(rollout: RolloutRecord, report: GateReport) -> bool:
    """Which side a rollout of the report's store is of. Format 1 told them apart by step."""
    if report.format == 1:
        return rollout.slot is not None and rollout.slot.step == 1
    return rollout.answered_by not in (None, CASCADE, ENDPOINT)
