"""What holds conversations can be read only by its owner, whatever the umask."""

import os
import subprocess
import sys

import boto3
import moto
import pytest

from rftkit.cli.export import export
from rftkit.errors import UsageError
from rftkit.store import Store
from rftkit.training.mirror.sync import restore
from rftkit.ui.runs import find_runs
from tests.support.training import CheckpointingBackend, run_with, varied, write_transcripts


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def is_private(path):
    return not path.stat().st_mode & 0o077


def exposed(folder):
    """The files with content that another user could read, once they have entered `folder`."""
    found = []
    for entry in folder.iterdir():
        if entry.is_symlink() or is_private(entry):
            continue
        if entry.is_dir():
            found += exposed(entry)
        elif entry.stat().st_size:
            found.append(entry.name)
    return found


async def train(folder, vllm, **tables):
    transcripts = write_transcripts(folder / "calls.jsonl", [("My card is 4111.", "Thanks.")])
    backend = CheckpointingBackend(vllm, folder / "run")
    await run_with(folder, backend, varied(), warm_start={"transcripts": transcripts}, **tables)
    return folder / "run"


async def test_a_run_and_its_copies_of_transcripts(tmp_path, vllm):
    run = await train(tmp_path, vllm)

    assert is_private(run) and exposed(run) == []
    assert is_private(run / "warm_start" / "trained.jsonl")


def test_a_live_stores_log_and_an_empty_folder_that_was_there(tmp_path):
    tmp_path.chmod(0o755)
    with Store.open(tmp_path):
        assert is_private(tmp_path)
        assert all(is_private(tmp_path / f"store.db{end}") for end in ("", "-wal", "-shm"))


async def test_an_open_run_is_closed_when_it_is_resumed_and_not_when_it_is_read(tmp_path, vllm):
    run = await train(tmp_path, vllm)
    subprocess.run(["chmod", "-R", "go+rX", run], check=True)
    Store.read(run).close()
    assert {"store.db", "trained.jsonl"} <= set(exposed(run))

    await train(tmp_path, vllm, train={"steps": 2})
    assert is_private(run) and exposed(run) == []


async def test_a_folder_with_the_users_own_files_stays_as_it_is(tmp_path, vllm):
    (tmp_path / "run").mkdir(0o755)
    (tmp_path / "run" / "notes.txt").write_text("For the team.")
    run = await train(tmp_path, vllm)

    assert run.stat().st_mode & 0o777 == 0o755 and exposed(run) == ["notes.txt"]


async def test_a_run_that_is_restored_from_its_mirror(tmp_path, vllm):
    with moto.mock_aws():
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="runs")
        await train(tmp_path, vllm, run={"mirror": "s3://runs/one"})
        assert await restore("s3://runs/one", tmp_path / "again")

    assert is_private(tmp_path / "again") and is_private(tmp_path / "again" / "store.db")


@pytest.mark.skipif(os.getuid() != 0, reason="Only root can act as another user.")
def test_another_user_is_told_why_there_is_nothing_to_browse(tmp_path):
    Store.open(tmp_path / "run").close()
    os.seteuid(65534)
    try:
        with pytest.raises(UsageError, match="private to another user"):
            find_runs([tmp_path / "run"])
    finally:
        os.seteuid(0)


async def test_exported_rollouts(tmp_path, vllm):
    run = await train(tmp_path, vllm)
    (out := tmp_path / "out").mkdir()
    (out / "earlier.jsonl").write_text("{}")
    for name in ("new.jsonl", "earlier.jsonl", "new.parquet"):
        export(run, output=out / name)
    with (out / "redirected.jsonl").open("wb") as file:
        subprocess.run([sys.executable, "-m", "rftkit", "export", run], stdout=file, check=True)

    assert [is_private(each) for each in out.iterdir()] == [True] * 4


def test_transcripts_that_are_printed_into_a_file(tmp_path):
    source = write_transcripts(tmp_path / "calls.jsonl", [("My card is 4111.", "Thanks.")])
    command = [sys.executable, "-m", "rftkit", "transcripts", "show", source]
    with (copy := tmp_path / "copy.jsonl").open("wb") as file:
        subprocess.run(command, stdout=file, check=True)

    assert "4111" in copy.read_text() and is_private(copy)
