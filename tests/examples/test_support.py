"""examples/support: its real agent, MCP server and teacher."""

import json
import subprocess
import sys

import pytest

from rftkit.config.loading import load_config
from rftkit.training import train
from rftkit.training.run import run
from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "support"


@pytest.fixture(scope="module")
def teacher():
    command = [sys.executable, EXAMPLE / "teacher.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()
        process.terminate()


def tasks_of(split):
    return list(map(json.loads, (EXAMPLE / f"{split}.jsonl").read_text().splitlines()))


async def test_the_teacher_passes_most_tasks_through_the_real_tools(tmp_path, backend, teacher):
    settings = [f"warm_start.api_base={teacher}", "warm_start.max_tasks=24", "train.steps=0"]
    summary = await run(load_config(EXAMPLE, settings), tmp_path, backend, None)
    assert summary.evals[0].pass_at_1 == 0
    assert 16 <= summary.record["teacher"]["passed"] < 24
    assert summary.record["warm_start"]["transcripts"] == summary.record["teacher"]["passed"]
    replies = [turn.reply for batch in backend.supervised for turn in batch.turns]
    called = {call["function"]["name"] for each in replies for call in each.get("tool_calls", ())}
    assert {"get_status", "escalate"} < called
    assert any(each["content"] == "What is the order number?" for each in replies)


def test_no_order_or_prompt_is_in_both_splits():
    for column in ("order", "prompt"):
        train, held = ({task[column] for task in tasks_of(s)} for s in ("train", "validation"))
        assert held and not train & held


@pytest.mark.full
@pytest.mark.timeout(1800)
async def test_a_warm_start_and_grpo_solve_what_the_base_model_never_does(tmp_path, teacher):
    config = load_config(EXAMPLE, [f"warm_start.api_base={teacher}"])
    base, _, tuned = (await train(config, run_dir=tmp_path)).evals
    assert base.pass_at_1 < 0.1
    assert tuned.pass_at_1 >= 0.8
