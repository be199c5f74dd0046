"""The games example on the real engine, which needs Java."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.hosts import teaching
from tests.support.tiny_models import save_model

pytestmark = pytest.mark.full


@pytest.mark.parametrize("game", ["arithmetic --calculator", "sorting", "twc", "mapreader"])
def test_the_teacher_wins_its_games_and_an_untrained_model_gets_lessons(
    game, tmp_path, monkeypatch
):
    ignored = shutil.ignore_patterns("runs", "*.jsonl")
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/games", tmp_path / "games", ignore=ignored))
    subprocess.run([sys.executable, "make_tasks.py", *game.split()], check=True)
    model = save_model(tmp_path / "model", max_position_embeddings=8192)
    small = [f"model={model}", "sampling.max_tokens=2", "eval.max_tasks=2", "warm_start.epochs=1"]
    small += ["warm_start.max_tasks=8", "train.steps=1", "train.groups_per_step=4"]
    rftkit = [sys.executable, "-m", "rftkit"]
    flags = [f"--set={each}" for each in (*small, "train.group_size=2")]
    with teaching("teacher.py", "--port") as url:
        monkeypatch.setenv("GAMES_URL", url)
        subprocess.run([*rftkit, "train", ".", "--no-ui", *flags], check=True)
    run = json.loads(subprocess.check_output([*rftkit, "show", "runs/default", "--json"]))
    assert (run["teacher"]["tasks"], run["teacher"]["passed"]) == (8, 8)
    assert run["steps"][-1]["metrics"]["lessons"] >= 2
