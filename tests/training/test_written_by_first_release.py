"""A run folder and a mirror that the code of release 0.1.0 writes here and now, on a real model."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
from moto.server import ThreadedMotoServer
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from rftkit.backends.stacked_adapter import check_first_adapter
from rftkit.cli.app import app
from rftkit.config.loading import load_config
from rftkit.errors import UsageError
from rftkit.store import Store
from rftkit.training.run import run
from tests.support import shipping
from tests.support.backends import plain_logprobs, plain_peft, save_adapter
from tests.support.releases import project_of_the_release, run_the_release
from tests.support.tiny_models import CHATML, save_model, tokenizer

RELEASE = "d52eae0"
MIRROR = "run.mirror=s3://runs/old"


def trained_by_the_release(folder, override):
    run_the_release(folder, "train", ".", "--no-ui", "--set", override)
    with Store.read(folder / "runs" / "default") as store:
        return store.steps()


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = project_of_the_release(tmp_path_factory.mktemp("released"), RELEASE)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        (s3 := boto3.client("s3", region_name="us-east-1")).create_bucket(Bucket="runs")
        steps = trained_by_the_release(folder, MIRROR)
        yield SimpleNamespace(folder=folder, steps=steps, s3=s3)
    server.stop()


def rftkit(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


async def go_on(old, folder, *overrides):
    config = load_config(old.folder, ["train.steps=4", *overrides])
    summary = await run(config, folder, shipping.in_this_process(config, folder), None)
    assert (summary.steps[:3], summary.steps[3].policy_step) == (old.steps, 4)
    assert summary.steps[3].metrics["logprob_gap_max"] < 1e-3


def assert_exports_what_was_served(old, folder, step, output):
    rftkit("export", folder, "--format", "adapter", "--step", step, "-o", output)
    with Store.read(folder) as store:
        rollout = next(each for each in store.rollouts() if each.policy_step == step)
        (turn,) = store.trajectory(rollout.id).turns
    found = plain_logprobs(plain_peft(old.folder / "model", output), turn)
    assert found.tolist() == pytest.approx(turn.logprobs, abs=1e-3)


@pytest.mark.full
async def test_the_folder_opens_exports_and_resumes(old, tmp_path):
    folder = shutil.copytree(old.folder / "runs" / "default", tmp_path / "run", symlinks=True)
    assert "sha256" not in (folder / "latest" / "rftkit.json").read_text()
    assert json.loads(rftkit("show", folder, "--json"))["status"] == "completed"
    rftkit("export", folder, "-o", tmp_path / "rollouts.jsonl")
    assert len((tmp_path / "rollouts.jsonl").read_text().splitlines()) == 8
    assert_exports_what_was_served(old, folder, 3, tmp_path / "before")

    await go_on(old, folder)
    assert_exports_what_was_served(old, folder, 4, tmp_path / "after")


@pytest.mark.full
async def test_the_mirror_resumes_on_an_empty_machine_and_then_on_another(old, tmp_path):
    def manifest():
        return json.load(old.s3.get_object(Bucket="runs", Key="old/rftkit-mirror.json")["Body"])

    assert (manifest()["format_version"], "store.db" in manifest()["files"]) == (1, True)
    for machine in ("first", "second"):
        await go_on(old, tmp_path / machine, MIRROR)
        assert (manifest()["format_version"], "store.db" in manifest()["files"]) == (2, False)
    assert_exports_what_was_served(old, tmp_path / "second", 4, tmp_path / "out")


@pytest.mark.full
@pytest.mark.parametrize(
    "ranks", [{"r": 4, "rank_pattern": {"v_proj": 12}}, {"r": 4}, {"r": 8}, {"r": 16}]
)
async def test_a_run_that_began_from_a_peft_folder(tmp_path, ranks):
    folder = project_of_the_release(tmp_path, RELEASE)
    first = save_adapter(folder / "model", folder / "first", lora_alpha=32, **ranks)
    tokenizer("Own. " + CHATML).save_pretrained(first)
    old = SimpleNamespace(folder=folder, steps=trained_by_the_release(folder, "model=first"))
    run_dir = folder / "runs" / "default"

    def assert_exports(step, name):
        assert_exports_what_was_served(old, run_dir, step, tmp_path / name)
        assert AutoTokenizer.from_pretrained(tmp_path / name).chat_template.count("Own. ") == 1

    assert_exports(3, "before")
    rftkit("export", run_dir, "--format", "merged", "--step", 3, "-o", tmp_path / "merged")
    _, turn = shipping.served_turn(run_dir, 3)
    found = plain_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), turn)
    assert found.tolist() == pytest.approx(turn.logprobs, abs=1e-3)

    await go_on(old, run_dir, "model=first")
    with Store.read(run_dir) as store:
        (resumed,) = store.trajectory(next(store.rollouts(split="train", step=4)).id).turns
    assert resumed.prompt_token_ids == turn.prompt_token_ids
    found = plain_logprobs(plain_peft(folder / "model", tmp_path / "before"), resumed)
    assert found.tolist() == pytest.approx(resumed.logprobs, abs=1e-3)
    assert_exports(4, "after")


def test_a_peft_folder_with_more_than_its_checkpoints_hold_is_refused(tmp_path):
    first = save_adapter(save_model(tmp_path / "m"), tmp_path / "a", modules_to_save=["lm_head"])
    with pytest.raises(UsageError, match=r"also holds .*lm_head"):
        check_first_adapter(Path(first))
