"""A run, its mirror and its gate, which the code of release 0.2.0 writes here and now."""

import json
import shutil

import boto3
import pytest
from moto.server import ThreadedMotoServer
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.config.loading import load_config
from rftkit.evaluation.gate.saved import saved_reports
from rftkit.store import Store
from rftkit.store.json_lines import rollout_lines
from rftkit.training.run import run
from rftkit.ui.gate import gate_page
from rftkit.ui.gate_tasks import gate_task_page
from rftkit.ui.runs import Run
from tests.support import shipping
from tests.support.fake_llm import FakeLLM
from tests.support.releases import project_of_the_release, run_the_release

pytestmark = pytest.mark.full

MIRROR = "run.mirror=s3://runs/second"


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = project_of_the_release(tmp_path_factory.mktemp("released"), "4152003")
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    with pytest.MonkeyPatch.context() as patch, FakeLLM() as llm:
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="runs")
        llm.always = "Hello."
        with (folder / "rft.toml").open("a") as config:
            config.write(
                f'\n[warm_start]\nmodel = "{llm.model}"\napi_base = "{llm.url}"\nmin_reward = 0'
            )
        run_the_release(folder, "train", ".", "--no-ui", "--set", MIRROR)
        gate = "eval", ".", "--gate=5", "--step=latest", "--model", llm.model, "--api-base", llm.url
        run_the_release(folder, *gate)
        yield folder
    server.stop()


def test_it_is_read_whole_and_unchanged(old, tmp_path):
    run_dir = old / "runs" / "default"
    before = (run_dir / "store.db").read_bytes()
    shown = json.loads(CliRunner().invoke(app, ["show", str(run_dir), "--json"]).stdout)
    assert [each["stage"] for each in shown["stages"]] == ["warm start", "GRPO"]
    with Store.read(run_dir) as store:
        rows = list(map(json.loads, rollout_lines(store)))
        page = gate_page(Run("run", store))
        task = gate_task_page(Run("run", store), 0, page["name"])
    assert {(row["split"], row["answered_by"]) for row in rows} == {
        ("train", "policy"),
        ("validation", "policy"),
        ("teacher", "openai/fake"),
    }
    (report,) = saved_reports(run_dir).values()
    assert (report.verdict, report.production.completion_tokens) == ("pass", 50)
    assert "Hello." in str(task["sides"][1]) and "Hello." not in str(task["sides"][0])

    command = ["export", str(run_dir), "--format=adapter", "--step=latest", "-o", str(tmp_path)]
    done = CliRunner().invoke(app, command, catch_exceptions=False)
    assert "Gate: Pass" in done.stderr and "Run it again before you rely on it." in done.stderr
    assert (run_dir / "store.db").read_bytes() == before


@pytest.mark.parametrize("source", ["folder", "mirror"])
async def test_it_resumes(old, tmp_path, source):
    run_dir = tmp_path / "run"
    if source == "folder":
        shutil.copytree(old / "runs" / "default", run_dir, symlinks=True)
    with Store.read(old / "runs" / "default") as store:
        steps = store.steps()
    config = load_config(old, ["train.steps=4", *([MIRROR] if source == "mirror" else [])])

    summary = await run(config, run_dir, shipping.in_this_process(config, run_dir), None)

    assert (summary.status, summary.steps[:-1]) == ("completed", steps)
