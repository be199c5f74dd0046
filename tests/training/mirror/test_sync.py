"""The run's copy in S3, through boto3 on moto."""

import hashlib
import json
import shutil
import sqlite3
import threading
from contextlib import closing

import boto3
import moto
import pytest
from botocore.client import BaseClient
from botocore.exceptions import EndpointConnectionError

from rftkit.errors import RunError, UsageError
from rftkit.store import Store
from rftkit.training.loop import Loop
from rftkit.training.mirror.store_chain import ChainState
from rftkit.training.mirror.sync import restore
from tests.support.runtime import until
from tests.support.training import CheckpointingBackend, recorded, run_with, trajectories, varied

MANIFEST = "team/one/rftkit-mirror.json"
PROMPTS = list("abcdef")


@pytest.fixture(autouse=True)
def s3():
    with moto.mock_aws():
        client = boto3.client("s3", region_name="us-east-1")
        client.create_bucket(Bucket="runs")
        yield client


@pytest.fixture
def go(tmp_path, vllm):
    """Runs on a machine, which is a folder. The latest backend is `go.backend`."""

    async def go(machine, steps, handler=None, mirror="s3://runs/team/one"):
        (folder := tmp_path / machine).mkdir(exist_ok=True)
        go.backend = CheckpointingBackend(vllm, folder / "run")
        tables = {"train": {"steps": steps, "groups_per_step": 1}, "run": {"mirror": mirror}}
        return await run_with(folder, go.backend, handler or varied(), *PROMPTS, **tables)

    return go


@pytest.fixture
def intercept(monkeypatch):
    """Has `hook(key)` called before each object is put."""

    def intercept(hook):
        def call(client, operation, arguments):
            if operation == "PutObject":
                hook(arguments["Key"])
            return original(client, operation, arguments)

        monkeypatch.setattr(BaseClient, "_make_api_call", call)

    original = BaseClient._make_api_call
    return intercept


def manifest(s3):
    return json.load(s3.get_object(Bucket="runs", Key=MANIFEST)["Body"])


def keys(s3):
    return {entry["Key"] for entry in s3.list_objects_v2(Bucket="runs")["Contents"]}


def unreachable():
    raise EndpointConnectionError(endpoint_url="s3")


async def test_another_machine_goes_on_and_pruned_checkpoints_leave(go, s3, tmp_path, vllm):
    s3.put_object(Bucket="runs", Key="team/one/rftkit-files/notes.txt", Body=b"mine")
    (tmp_path / "a/run/tasks").mkdir(parents=True)
    (tmp_path / "a/run/tasks/train.jsonl").write_text("generated")
    first = await go("a", 3)
    second = await go("b", 6)

    assert second.steps[:3] == first.steps
    assert sorted(go.backend.weights) == PROMPTS
    assert len(vllm.requests) == len(trajectories(tmp_path / "b")) == 24
    assert (tmp_path / "b/run/tasks/train.jsonl").read_text() == "generated"
    assert (tmp_path / "b/run/best").resolve().name == "0006"
    assert go.backend.checkpoints.steps() == [6]
    files = manifest(s3)["files"]
    assert {name for name in files if "checkpoints" in name} == {
        "checkpoints/0006/weights",
        "checkpoints/0006/rftkit.json",
    }
    wanted = [*files.values(), "notes.txt"]
    others = {key for key in keys(s3) if f"rftkit-store/{manifest(s3)['chain']}/" not in key}
    assert others == {MANIFEST, *(f"team/one/rftkit-files/{name}" for name in wanted)}


async def test_each_step_is_mirrored_while_the_run_goes_on(go, s3):
    async def after_the_last_step_is_mirrored(prompt):
        await until(lambda: manifest(s3)["steps"] == go.backend.step and manifest(s3)["files"])

    summary = await go("a", 3, varied(after_the_last_step_is_mirrored))
    assert [step.failures for step in summary.steps] == [{}] * 3


async def test_a_slow_mirror_holds_up_no_step_and_keeps_its_checkpoint(
    go, s3, intercept, tmp_path, capsys
):
    done = threading.Event()
    intercept(lambda key: key == MANIFEST or done.wait(60))

    async def release_at_the_last_step(prompt):
        if go.backend.step == 3 and not done.is_set():
            assert 0 in go.backend.checkpoints.steps()
            assert manifest(s3)["files"] == {}
            done.set()

    summary = await go("a", 4, varied(release_at_the_last_step))
    assert [step.failures for step in summary.steps] == [{}] * 4
    assert (manifest(s3)["steps"], go.backend.checkpoints.steps()) == (4, [4])
    assert "behind" not in capsys.readouterr().err


@pytest.mark.parametrize("breaks_at", ["rftkit-files", "rftkit-store", MANIFEST])
async def test_a_copy_cut_short_leaves_the_last_whole_one(go, intercept, capsys, breaks_at):
    await go("a", 2)
    intercept(lambda key: go.backend.step > 2 and breaks_at in key and unreachable())
    with pytest.raises(RunError, match=r"Training is complete.*mirror is behind"):
        await go("a", 4)
    assert "warning: The mirror is behind" in capsys.readouterr().err

    intercept(lambda key: None)
    await go("b", 6)
    assert "after step 2" in capsys.readouterr().err
    assert sorted(go.backend.weights) == PROMPTS


async def test_the_same_command_brings_a_mirror_that_is_behind_up_to_date(go, s3):
    await go("a", 2, mirror=None)
    await go("a", 2)
    assert manifest(s3)["steps"] == 2


async def test_a_folder_that_is_behind_or_another_run_cannot_overwrite_the_mirror(go, s3):
    await go("a", 1)
    await go("b", 2)
    await go("c", 3, mirror=None)
    before = manifest(s3)
    for machine in "ac":
        with pytest.raises(UsageError, match=r"holds steps that .* does not.*empty folder"):
            await go(machine, 4)
    assert manifest(s3) == before


async def test_a_trainer_whose_mirror_was_taken_over_stops(go, s3, tmp_path):
    theirs = {"writer": "another", "steps": 0, "files": {}}

    async def take_over(prompt):
        await until(lambda: manifest(s3)["files"] or manifest(s3) == theirs)
        s3.put_object(Bucket="runs", Key=MANIFEST, Body=json.dumps(theirs))

    with pytest.raises(RunError, match="Another trainer has taken over"):
        await go("a", 500, varied(take_over))
    assert (manifest(s3), recorded(tmp_path / "a").status) == (theirs, "failed")


async def test_a_damaged_copy_is_not_restored(go, s3, tmp_path):
    await go("a", 1)
    key = f"team/one/rftkit-files/{manifest(s3)['files']['checkpoints/0001/weights']}"
    s3.put_object(Bucket="runs", Key=key, Body=b"[]")
    with pytest.raises(UsageError, match=r"copy of weights .* is damaged"):
        await go("b", 2)
    assert not list((tmp_path / "b/run").iterdir())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format_version": 3, "files": []}, "newer rftkit"),
        ({"files": {"tasks/../../outside": hashlib.sha256().hexdigest()}}, "damaged"),
        ([], "damaged"),
    ],
)
async def test_a_manifest_that_cannot_be_read_is_left_alone(go, s3, content, message):
    s3.put_object(Bucket="runs", Key=MANIFEST, Body=json.dumps(content))
    with pytest.raises(UsageError, match=message):
        await go("a", 1)
    assert manifest(s3) == content


@pytest.mark.parametrize(
    ("mirror", "message"),
    [("s3://nowhere/run", "NoSuchBucket.*Check run.mirror"), ("runs/one", "s3://bucket/prefix")],
)
async def test_a_wrong_mirror_is_refused_before_any_rollout(go, vllm, mirror, message):
    with pytest.raises(UsageError, match=message):
        await go("a", 1, mirror=mirror)
    assert not vllm.requests


@pytest.fixture
def calls(monkeypatch):
    """Has `hook(operation, arguments, send)` make each call to S3."""

    def calls(hook):
        def call(client, operation, arguments):
            return hook(operation, arguments, lambda: original(client, operation, arguments))

        monkeypatch.setattr(BaseClient, "_make_api_call", call)

    original = BaseClient._make_api_call
    return calls


def rows(folder):
    with closing(sqlite3.connect(folder / "run" / "store.db")) as db:
        tables = "run", "tasks", "steps", "evals", "rollouts", "turns"
        return [sorted(db.execute(f"SELECT * FROM {table}")) for table in tables]


@pytest.fixture
def after_every_step(monkeypatch):
    """Steps that share a copy would hide what each copy costs."""
    keep = Loop._keep_checkpoints

    async def waiting(loop, last):
        await keep(loop, last)
        await loop._mirror.idle()

    monkeypatch.setattr(Loop, "_keep_checkpoints", waiting)


@pytest.mark.full
@pytest.mark.usefixtures("after_every_step")
async def test_bytes_sent_grow_as_the_run_does(go, calls, tmp_path):
    def counted(operation, arguments, send):
        if operation == "PutObject":
            sent[-1] += len(arguments["Body"])
        return send()

    sent = []
    calls(counted)
    for machine, steps, prefix in (("a", 10, "a"), ("b", 100, "b"), ("c", 101, "b")):
        sent.append(0)
        await go(machine, steps, mirror=f"s3://runs/{prefix}")
    print(sent)
    assert sent[1] <= 12 * sent[0]
    assert sent[2] < sent[0], "another machine goes on with the same chain"
    await restore("s3://runs/b", tmp_path / "d" / "run")
    assert rows(tmp_path / "d") == rows(tmp_path / "c")


@pytest.mark.usefixtures("after_every_step")
@pytest.mark.full
async def test_the_mirror_is_whole_after_every_single_write(go, calls, s3, tmp_path):
    """A kill leaves the bucket as it was after some call. An empty machine goes on from each."""

    def copied(operation, arguments, send):
        reply = send()
        if operation in ("PutObject", "DeleteObject") and arguments["Key"].startswith("team/"):
            states.append(f"state/{len(states)}")
            for key in (key for key in keys(s3) if key.startswith("team/one/")):
                target = key.replace("team/one", states[-1])
                s3.copy_object(Bucket="runs", Key=target, CopySource=f"runs/{key}")
        return reply

    states = []
    calls(copied)
    await go("a", 1)
    (tmp_path / "a" / "run" / ".mirrored").unlink()  # so that a new chain replaces the old one
    await go("a", 2)
    calls(lambda operation, arguments, send: send())

    assert len(states) > 20
    assert len({key.split("/")[3] for key in keys(s3) if "one/rftkit-store" in key}) == 1
    for number, state in enumerate(states):
        summary = await go(f"machine-{number}", 3, mirror=f"s3://runs/{state}")
        assert (len(summary.steps), len(set(go.backend.weights))) == (3, 3), state


async def test_a_turn_that_came_too_late_is_so_in_the_mirror_too(go, tmp_path):
    await go("a", 1)
    with Store.open(tmp_path / "a" / "run") as store:
        await store.recorder().mark_unreceived(next(store.rollouts()).id, 1)
    await go("a", 1)
    await restore("s3://runs/team/one", tmp_path / "b" / "run")
    assert rows(tmp_path / "b") == rows(tmp_path / "a")
    assert [len(each.turns) for each in trajectories(tmp_path / "b")] == [0, 1, 1, 1]


async def test_a_store_put_back_from_a_copy_is_sent_whole(go, tmp_path):
    async def fail(prompt):
        raise ConnectionError

    await go("a", 1)
    shutil.copy(tmp_path / "a" / "run" / "store.db", tmp_path / "copy.db")
    with pytest.raises(RunError, match="No rollout"):
        await run_with(
            tmp_path / "a",
            go.backend,
            varied(fail),
            *PROMPTS,
            agent={"retries": 0},
            train={"steps": 9, "groups_per_step": 4},
            run={"mirror": "s3://runs/team/one"},
        )
    shutil.copy(tmp_path / "copy.db", tmp_path / "a" / "run" / "store.db")
    await go("a", 2)
    await restore("s3://runs/team/one", tmp_path / "b" / "run")
    assert rows(tmp_path / "b") == rows(tmp_path / "a")


async def test_a_write_that_is_resent_meets_itself(go, calls, s3, capsys):
    def twice(operation, arguments, send):
        if operation == "PutObject" and arguments["Key"] == MANIFEST:
            send()
        return send()

    calls(twice)
    await go("a", 2)
    assert manifest(s3)["steps"] == 2
    assert "behind" not in capsys.readouterr().err


async def test_a_trainer_that_lost_its_folder_sends_nothing_more(go, s3, tmp_path):
    async def lose_it(prompt):
        await until(lambda: manifest(s3)["steps"] == go.backend.step and manifest(s3)["files"])
        if go.backend.step == 1:
            shutil.rmtree(tmp_path / "a" / "run", ignore_errors=True)

    with pytest.raises(RunError, match="deleted, moved or replaced"):
        await go("a", 3, varied(lose_it))
    assert not (tmp_path / "a" / "run").exists()
    assert len((await go("a", 2)).steps) == 2


async def test_a_folder_without_its_checkpoints_does_not_empty_the_mirror(go, tmp_path):
    await go("a", 2)
    shutil.rmtree(tmp_path / "a" / "run" / "checkpoints")
    with pytest.raises(UsageError, match="Restore its checkpoints"):
        await go("a", 3)
    await go("b", 6)
    assert sorted(go.backend.weights) == PROMPTS


@pytest.mark.usefixtures("after_every_step")
async def test_damage_during_a_run_does_not_reach_the_mirror(go, tmp_path, capsys):
    async def damage_it(prompt):
        if go.backend.step == 2:
            (go.backend.checkpoints.path(2) / "weights").write_text("[]")
            raise ValueError

    with pytest.raises(RunError, match="No rollout"):
        await go("a", 9, varied(damage_it))
    assert "0002/weights is damaged" in capsys.readouterr().err
    await go("b", 7)
    assert len(go.backend.weights) == go.backend.step > 2


async def test_a_chain_that_has_lost_a_link_is_named_and_then_sent_again(go, s3, tmp_path):
    await go("a", 2)
    oldest = ChainState.read(tmp_path / "a" / "run").links[0]
    s3.delete_object(Bucket="runs", Key=next(key for key in keys(s3) if oldest in key))
    with pytest.raises(UsageError, match=f"has lost rftkit-store/.*{oldest}"):
        await go("b", 3)
    await go("a", 2)
    assert len((await go("b", 3)).steps) == 3


async def test_a_stray_log_is_not_replayed_over_a_restored_store(go, tmp_path):
    await go("a", 1)
    (tmp_path / "a" / "run" / "store.db").rename(tmp_path / "a" / "run" / "store.db-wal")
    with pytest.raises(UsageError, match=r"store\.db-wal is the log of a store that is gone"):
        await go("a", 2)
