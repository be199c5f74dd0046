"""The GSM8K example, on three model-written rows in that dataset's shape."""

import json
import os
import shutil
import subprocess
import sys

import boto3
import pytest
import yaml
from moto.server import ThreadedMotoServer

from rftkit.config.loading import load_config
from rftkit.store import Store
from rftkit.training.run import run
from tests.support import ROOT
from tests.support.peers import python_with

EXAMPLE = ROOT / "examples" / "gsm8k"
ROWS = [
    {
        "question": "A crate has 600 figs. How many are in two?",
        "answer": "<<2*600=1200>>\n#### 1,200",
    },
    {"question": "It is 2 degrees and cools by 5. What is it now?", "answer": "2-5=-3\n#### -3"},
    {"question": "Three pens cost $6. What does one cost?", "answer": "6/3=<<6/3=2>>2\n#### 2"},
]
REPLIES = {
    "A crate": {"#### 1200": 1, "So:\n#### $1,200.00.": 1, "#### 1200\n#### 12": 0, "1200": 0},
    "It is 2": {"#### -3": 1, "#### 3": 0.1, "####": 0, "": 0},
    "Three p": {"#### 2 dollars": 1, "#### 2.5": 0.1, "#### 20": 0.1, "#### two": 0},
}


def write_rows(path):
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


async def test_the_agent_rewards_the_one_number_it_gives(vllm, backend, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl")
    sizes = ["train.steps=1", "train.groups_per_step=3", "train.group_size=4"]
    sizes += ["train.adaptive_groups=false"]  # so that every reply is given
    config = load_config(EXAMPLE, [f"tasks={{train='{rows}',prompt_column='question'}}", *sizes])
    unsaid = {start: list(replies) for start, replies in REPLIES.items()}
    vllm.respond = lambda request: unsaid[request["messages"][-1]["content"][:7]].pop()

    await run(config, tmp_path / "run", backend, None)

    found = {start: {} for start in REPLIES}
    for member in (member for group in backend.batches[0] for member in group):
        [turn] = member.turns
        said = turn.response["choices"][0]["message"]["content"]
        found[turn.request["messages"][-1]["content"][:7]][said] = member.reward
    assert found == REPLIES


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_task_file_goes_on_from_the_mirror_on_a_new_machine(tmp_path):
    from tests.support.tiny_models import save_model

    # `datasets` looks for a name among the folders here before it asks the Hub.
    (dataset := tmp_path / "openai" / "gsm8k").mkdir(parents=True)
    files = [
        {"split": s, "path": write_rows(dataset / f"{s}.jsonl").name} for s in ("train", "test")
    ]
    card = yaml.safe_dump({"configs": [{"config_name": "main", "data_files": files}]})
    (dataset / "README.md").write_text(f"---\n{card}---\n")
    shutil.copy(EXAMPLE / "agent.py", tmp_path)
    middle = (EXAMPLE / "rft.toml").read_text().partition("[agent]")[2].partition("[train]")[0]
    model = save_model(tmp_path / "model")
    task = yaml.safe_load((EXAMPLE / "sky.yaml").read_text())
    (s3 := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    url = "http://{}:{}".format(*s3.get_host_and_port())
    boto3.client("s3", endpoint_url=url, region_name="us-east-1").create_bucket(Bucket="runs")

    def machine(name, steps):
        sizes = f"[train]\nsteps={steps}\ngroups_per_step=1\ngroup_size=2\n[sampling]\nmax_tokens=4"
        (tmp_path / "rft.toml").write_text(f"model='{model}'\n[agent]{middle}{sizes}")
        (home := tmp_path / name).mkdir()
        (home / "trainer").symlink_to(sys.prefix)
        offline = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "AWS_ENDPOINT_URL": url}
        given = {"HOME": str(home), "CONFIG": ".", "MIRROR": "s3://runs/gsm8k"}
        command, variables = ["bash", "-c", task["run"]], os.environ | offline | given
        subprocess.run(command, cwd=tmp_path, env=variables, check=True)
        with Store.read(home / "run") as store:
            return store.steps()

    try:
        first, second = machine("first", 1), machine("second", 2)
    finally:
        s3.stop()
    assert len(second) == 2 and second[:1] == first


@pytest.mark.full
def test_the_task_file_fits_skypilots_schema(tmp_path):
    task = yaml.safe_load((EXAMPLE / "sky.yaml").read_text())
    for given in (task["envs"], task["secrets"]):  # on the command line
        given.update({name: "given" for name, value in given.items() if value is None})
    code = """
import json, sys
from sky.utils import common_utils, schemas
task = json.load(sys.stdin)
common_utils.validate_schema(task, schemas.get_task_schema())
common_utils.validate_schema(task["resources"], schemas.get_resources_schema())
"""
    quiet = os.environ | {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    command = [python_with("skypilot", "skypilot==0.14.1"), "-c", code]
    subprocess.run(command, input=json.dumps(task), text=True, env=quiet, check=True)
