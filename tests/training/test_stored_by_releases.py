"""What earlier releases stored and showed, as `tests/support/released` has packed it."""

import json
import shutil
import tarfile

import boto3
import pytest
from moto.server import ThreadedMotoServer
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.migration import migrate
from rftkit.store import Store
from tests.support import ROOT
from tests.support.fake_vllm import FakeVllm
from tests.support.released import scenario
from tests.support.training import run_with, varied

COMMITS = ["d52eae0", "4152003", "253c046"]

each_commit = pytest.mark.parametrize("stored", COMMITS, indirect=True)
each_with_capture = pytest.mark.parametrize("stored", COMMITS[1:], indirect=True)
each_project = pytest.mark.parametrize("name", scenario.TABLES)


@pytest.fixture
def stored(request, tmp_path):
    with tarfile.open(ROOT / "tests/support/released" / f"{request.param}.tar.xz") as packed:
        packed.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


@pytest.fixture
def bucket(stored, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    s3 = boto3.client("s3", region_name="us-east-1")
    s3.create_bucket(Bucket=scenario.BUCKET)
    for path in (stored / "bucket").rglob("*"):
        if path.is_file():
            key = path.relative_to(stored / "bucket").as_posix()
            s3.put_object(Bucket=scenario.BUCKET, Key=key, Body=path.read_bytes())
    yield
    server.stop()


def rftkit(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def rows_in(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_rows_hold(rows, old_rows):
    """A row may have gained fields since."""
    for row, old in zip(rows, old_rows, strict=True):
        assert {key: row[key] for key in old} == old


def assert_shown_and_exported_as_then(project, run_dir):
    assert scenario.figures(run_dir) == json.loads((project / "figures.json").read_text())
    old_rows = rows_in((project / "rollouts.jsonl").read_text())
    rftkit("export", run_dir, "-o", project / "now.jsonl")
    assert_rows_hold(rows_in((project / "now.jsonl").read_text())[: len(old_rows)], old_rows)


async def assert_resumes(project, folder, mirrored):
    with FakeVllm(scenario.respond) as vllm:
        summary = await scenario.train(folder, project.name, vllm, steps=3, mirrored=mirrored)
    assert (summary.status, [step.policy_step for step in summary.steps]) == (
        "completed",
        [1, 2, 3],
    )
    # The scripted weights are the prompts of all the comparisons that were trained on.
    before = json.loads((project / "run/checkpoints/0002/weights").read_text())
    assert json.loads((folder / "run/latest/weights").read_text())[: len(before)] == before
    assert_shown_and_exported_as_then(project, folder / "run")


@each_commit
@each_project
def test_a_run_shows_and_exports_what_it_did_and_is_unchanged(stored, name):
    before = (stored / name / "run/store.db").read_bytes()
    assert_shown_and_exported_as_then(stored / name, stored / name / "run")
    assert (stored / name / "run/store.db").read_bytes() == before


@each_commit
@each_project
async def test_the_migration_stores_once_what_the_release_showed(stored, name):
    shown = json.loads((stored / name / "figures.json").read_text())["rollouts"]
    with Store.open(stored / name / "run") as store:
        await migrate(store)
        credits = {each.id: each.credit for each in store.rollouts() if each.credit}
        assert all(each.rules for each in store.evals())
        assert not store.queries().groups_without_credit()
    assert credits == {
        id_: (reward, by_turn or whole)
        for id_, (reward, whole, by_turn) in shown.items()
        if reward is not None
    }


@each_commit
@each_project
async def test_a_run_resumes_from_its_folder(stored, name, tmp_path):
    folder = shutil.copytree(stored / name, tmp_path / "copy", symlinks=True)
    await assert_resumes(stored / name, folder, mirrored=False)


@each_commit
@pytest.mark.usefixtures("bucket")
async def test_a_run_resumes_from_its_mirror_on_an_empty_machine_and_then_another(stored, tmp_path):
    for machine in ("first", "second"):
        (tmp_path / machine).mkdir()
        await assert_resumes(stored / "penalised", tmp_path / machine, mirrored=True)


@each_with_capture
def test_captured_calls_show_what_they_did(stored):
    old_rows = rows_in((stored / "transcripts.jsonl").read_text())
    assert [row.get("reward") for row in old_rows].count(1) == 2
    assert_rows_hold(rows_in(rftkit("transcripts", "show", stored / "captured")), old_rows)
    summary = json.loads(rftkit("transcripts", "summary", stored / "captured", "--json"))
    assert_rows_hold(summary["models"], json.loads((stored / "summary.json").read_text())["models"])


@each_with_capture
async def test_captured_calls_warm_start_a_run(stored, tmp_path, backend):
    warm_start = {"transcripts": str(stored / "captured"), "epochs": 1}
    await run_with(tmp_path, backend, varied(), warm_start=warm_start)
    prompts = {turn.messages[0]["content"] for batch in backend.supervised for turn in batch.turns}
    assert prompts == {"Add 0.", "Add 2.", "Add 3."}
