"""Gives captured calls their rewards from a table."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from rftkit.errors import UsageError
from rftkit.sdk.capture.feedback import save_feedback
from rftkit.sdk.capture.storage import is_id
from rftkit.sdk.results import as_number
from rftkit.sources import Source, SourceReport
from rftkit.sources.tables import UnclearHeader
from rftkit.transcripts.captured import CapturedCalls

# Each write waits for the disk or the network.
_THREADS = 8
_WORDS = {"true": 1.0, "false": 0.0}


def add_feedback(captured: CapturedCalls, table: str, warn: Callable[[str], None]) -> list[str]:
    """Store each row's reward, an id's last one if it has several. Returns the ids."""
    report = SourceReport(table)
    try:
        rows = {id_: (name, reward) for id_, name, reward in _rows(table, report, captured)}
    except UnclearHeader:
        raise UsageError(f"{table} must begin with a row that names `id` and `reward`.") from None
    finally:
        for warning in report.warnings():
            warn(warning)
    if not rows:
        raise UsageError(
            f"{table} has no usable row. Each needs the `id` of a call in this source, from "
            "rftkit.capture_id(), and a `reward` that is a number."
        )

    def save(id_: str) -> None:
        save_feedback(captured.storage, *rows[id_])

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(save, rows))
    return list(rows)


def without_call(captured: CapturedCalls, ids: list[str]) -> list[str]:
    with ThreadPoolExecutor(_THREADS) as pool:
        are_there = list(pool.map(captured.has_call, ids))
    return [id_ for id_, is_there in zip(ids, are_there, strict=True) if not is_there]


def _rows(
    table: str, report: SourceReport, captured: CapturedCalls
) -> Iterator[tuple[str, str, float]]:
    """The id of each usable row, the file that its reward goes to, and that reward."""
    for place, value in Source(table, "feedback").table(report, "id"):
        row = {k.strip().lower(): v for k, v in value.items()} if isinstance(value, dict) else {}
        id_ = str(row.get("id")).strip()
        if not {"id", "reward"} <= row.keys():
            report.skip(place, f"it needs the columns id and reward, and has {[*row][:20]}")
        elif not is_id(id_):
            report.skip(place, f"{id_!r:.80} is unknown: no captured call has an id of that form")
        elif (reward := _number(row["reward"])) is None:
            report.skip(place, f"its reward, {row['reward']!r:.40}, is not a number such as 0.5")
        elif (name := captured.feedback_name(id_)) is None:
            report.skip(place, f"the call {id_} is not here. Name the place that RFT_CAPTURE names")
        else:
            yield id_, name, reward


def _number(cell: object) -> float | None:
    try:
        if isinstance(cell, str):  # Spreadsheets in many languages write 0,5.
            text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
            is_decimal = len(text.partition(",")[2]) != 3 or text.lstrip("-").startswith("0,")
            cell = _WORDS[text] if text in _WORDS else float(text.replace(",", ".", is_decimal))
        return as_number(cell)
    except ValueError:
        return None
