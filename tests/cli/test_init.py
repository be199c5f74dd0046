"""The starter project."""

import runpy
from collections import Counter

import pytest
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.config.loading import load_config
from rftkit.errors import UsageError
from rftkit.store import Store
from rftkit.training.run import run
from tests.support.fake_vllm import FakeVllm
from tests.support.training import ScriptedBackend


def init(*arguments):
    return CliRunner().invoke(app, ["init", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize("framework", ["openai", "strands"])
async def test_the_starter_trains_and_rewards_the_right_team(tmp_path, monkeypatch, framework):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    folder = tmp_path / "new" / "my agent"
    done = init(folder, "--framework", framework)
    assert done.stdout.splitlines() == [
        str(folder / n) for n in ("agent.py", "tasks.csv", "test.csv", "rft.toml")
    ]
    assert f"rftkit train '{folder}'" in done.stderr

    config = load_config(folder, ["train.steps=1", "train.group_size=2", "sampling.max_tokens=9"])
    agent = runpy.run_path(str(folder / "agent.py"))["triage"]
    with FakeVllm(lambda request: "Billing") as vllm:
        summary = await run(config, folder / "run", ScriptedBackend(vllm), agent)

    assert summary.status == "completed"
    with Store.read(folder / "run") as store:
        rewards = Counter(
            (store.task(r.slot.task_id).row["team"], *r.rewards) for r in store.rollouts()
        )
    assert set(rewards) == {("billing", 1), ("delivery", 0), ("login", 0)}


def test_nothing_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rft.toml").write_text("mine")
    (tmp_path / "tasks.csv").symlink_to("nowhere")
    with pytest.raises(UsageError, match=r"would overwrite tasks\.csv, rft\.toml"):
        init()
    with pytest.raises(UsageError, match=r"Could not write in rft\.toml"):
        init("rft.toml")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["rft.toml", "tasks.csv"]
    assert (tmp_path / "rft.toml").read_text() == "mine"
