"""The command as a user runs it: decorator, HTTP, store, ART, and a real (tiny) model."""

import json
import subprocess
import sys
from statistics import fmean

import pytest

from tests.support.tiny_models import save_model

AGENT = """
from openai import OpenAI
from rftkit import rft_handler
from rftkit_adapters.openai import wrap_client

client = wrap_client(OpenAI(api_key="unused", base_url="http://127.0.0.1:9"))

@rft_handler
def write_ascii(payload):
    messages = [{"role": "user", "content": payload["prompt"]}]
    reply = client.chat.completions.create(model="prod", messages=messages)
    text = reply.choices[0].message.content
    return {"reward": sum(letter.isascii() for letter in text) / 4}
"""
CONFIG = """
model = "model"
agent.target = "agent.py:write_ascii"
tasks = {train = "train.csv", validation = "validation.csv"}
train = {steps = 12, groups_per_step = 4, group_size = 8, learning_rate = 0.02}
eval = {temperature = 1, samples = 32, every = 100}
sampling.max_tokens = 4
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    save_model(folder / "model")
    (folder / "agent.py").write_text(AGENT)
    (folder / "broken.py").write_text("import json\nimport no_such_package\n")
    (folder / "rft.toml").write_text(CONFIG)
    (folder / "train.csv").write_text("prompt\none\ntwo\nthree\nfour\n")
    (folder / "validation.csv").write_text("prompt\nfive\nsix\n")
    return folder


def rftkit(*arguments):
    command = [sys.executable, "-m", "rftkit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def train(project, run_dir, *overrides):
    done = rftkit("train", project, "--run-dir", run_dir, *overrides)
    assert done.returncode == 0, done.stderr
    run = json.loads(rftkit("show", run_dir, "--json").stdout)
    rewards = [step["reward_mean"] for step in run["steps"]]
    before, after = (evaluation["reward_mean"] for evaluation in run["evals"])
    return done, run, fmean(rewards[-3:]) - fmean(rewards[:3]), after - before


def test_reward_rises(project, tmp_path):
    done, run, training_gain, validation_gain = train(project, tmp_path)

    assert min(training_gain, validation_gain) > 0.2
    assert run["status"] == "completed"
    assert "step 12/12" in done.stderr
    for line in ("Before:", "After:", f"Adapter: {tmp_path / 'best'}"):
        assert line in done.stdout
    assert (tmp_path / "best/adapter_model.safetensors").is_file()
    assert all(step["metrics"]["logprob_gap_max"] < 1e-3 for step in run["steps"])

    exported = rftkit("export", tmp_path, "--format", "jsonl").stdout.splitlines()
    rollouts = [r for r in map(json.loads, exported) if r["split"] == "train"]
    assert len(rollouts) == 12 * 4 * 8
    for rollout in rollouts:
        assert rollout["trained"]
        assert [turn["policy_step"] for turn in rollout["turns"]] == [rollout["step"] - 1]


@pytest.mark.full
def test_reward_stays_where_it_was_at_a_learning_rate_of_zero(project, tmp_path):
    _, _, *gains = train(project, tmp_path, "--set", "train.learning_rate=0")
    assert max(map(abs, gains)) < 0.1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=1", "Did you mean train.steps?"),
        ("tasks.train=absent.csv", "absent.csv"),
        ("model=./no/such/folder", "Cannot load the model './no/such/folder'. There is no such"),
        pytest.param(
            "model=nobody/no-such-model",
            "Cannot load the model 'nobody/no-such-model'",
            marks=pytest.mark.full,
        ),
        ("agent.target=broken.py:f", "no_such_package"),
    ],
)
def test_a_mistake_gets_one_message(project, tmp_path, monkeypatch, override, message):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = rftkit("train", project, "--run-dir", tmp_path, "--set", override)
    assert (done.returncode, done.stdout, done.stderr.count("error: ")) == (2, "", 1)
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_run_given_as_the_config_is_pointed_to_its_flag(tmp_path):
    (tmp_path / "store.db").touch()
    assert "goes in --run-dir" in rftkit("eval", tmp_path).stderr


def test_a_missing_config_or_run_gets_one_message(tmp_path):
    for command, message in (("train", "Cannot read the config"), ("show", "is not a run")):
        done = rftkit(command, tmp_path)
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
        assert message in done.stderr
