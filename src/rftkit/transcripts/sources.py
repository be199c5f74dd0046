"""Finds the transcripts in a file, a folder, a run's folder or S3."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from rftkit.errors import UsageError
from rftkit.records import Transcript
from rftkit.store import Store
from rftkit.store.database import FILE_NAME
from rftkit.store.json_lines import rollout_lines
from rftkit.tasks.arrow import read_parquet
from rftkit.tasks.fetching import fetch
from rftkit.tasks.json_files import read_json
from rftkit.tasks.report import Report
from rftkit.tasks.rows import Parsed, is_messages
from rftkit.tasks.text import decode_text
from rftkit.transcripts.formats import from_row
from rftkit.transcripts.rollouts import from_export

_SUFFIXES = (".jsonl", ".json", ".ndjson", ".parquet")


def read_transcripts(
    source: str, warn: Callable[[str], None], root: Path = Path()
) -> Iterator[Transcript]:
    """Each transcript in `source`, a file at a time. A bad one is skipped, and named to `warn`.

    A source with none that can be used is a `UsageError`.
    """
    found = False
    for name in _files(source, root):
        report = Report(name)
        try:
            for transcript in _transcripts(_rows(name, root, report), report):
                found = True
                yield transcript
        finally:
            for warning in report.warnings():
                warn(warning)
    if not found:
        raise UsageError(
            f"{source} has no usable transcript. One is a JSON object whose `messages` hold an "
            "assistant's reply, or a rollout that did not fail. In a folder, they are read from "
            f"files that end in {', '.join(_SUFFIXES)}."
        )


def _transcripts(rows: Parsed, report: Report) -> Iterator[Transcript]:
    for place, row in rows:
        try:
            row = {"messages": row} if is_messages(row) else row
            if not isinstance(row, dict):
                raise ValueError("it is not an object with `messages`")
            is_export = "turns" in row and "messages" not in row
            found = from_export(row) if is_export else [from_row(row)]
        except ValueError as error:
            report.skip(place, str(error))
            continue
        for transcript in found:
            yield replace(transcript, source=f"{report.name}, {report.unit} {place}")


def _rows(name: str, root: Path, report: Report) -> Parsed:
    if _is_run(path := root / Path(name).expanduser()):
        report.unit = "rollout"
        with Store.read(path) as store:
            yield from enumerate(map(json.loads, rollout_lines(store)), 1)
        return
    data = fetch(name, root, "transcript")
    if data.startswith(b"PAR1"):
        yield from read_parquet(data, report)
        return
    text, notice = decode_text(data, name)
    if notice:
        report.notices.append(f"{notice} If that is wrong, save it as UTF-8.")
    # Joining files with `cat` leaves their byte-order marks at the start of lines.
    yield from read_json(text.replace("\n\ufeff", "\n"), report)


def _files(source: str, root: Path) -> Iterator[str]:
    """The source itself, or the files and runs under it, in the order of their names."""
    if source.startswith("s3://"):
        yield from [source] if _is_data(source) else _objects(source)
    elif (folder := root / Path(source).expanduser()).is_dir() and not _is_run(folder):
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None
        for path in paths:
            is_folder = path.is_dir() and not path.is_symlink() and not path.name.startswith(".")
            if is_folder or _is_data(path.name):
                yield from _files(str(Path(source, path.name)), root)
    else:
        yield source


def _objects(prefix: str) -> list[str]:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, key = prefix.removeprefix("s3://").partition("/")
    folder = key and key.rstrip("/") + "/"
    try:
        pages = boto3.Session().client("s3").get_paginator("list_objects_v2")
        listed = pages.paginate(Bucket=bucket, Prefix=key)
        keys = [each["Key"] for page in listed for each in page.get("Contents", ())]
    except (BotoCoreError, ClientError) as error:
        raise UsageError(
            f"Cannot list {prefix}: {str(error).rstrip('.')}. Check the address, and that your "
            "AWS credentials allow s3:ListBucket on it."
        ) from None
    wanted = (k for k in keys if (k.startswith(folder) and _is_data(k)) or k == key != folder)
    return [f"s3://{bucket}/{each}" for each in wanted]


def _is_data(path: str) -> bool:
    name = path.rpartition("/")[2].lower()
    return not name.startswith(".") and name.removesuffix(".gz").endswith(_SUFFIXES)


def _is_run(path: Path) -> bool:
    return path.is_dir() and (path / FILE_NAME).is_file()
