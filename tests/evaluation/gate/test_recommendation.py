"""What a gate says to do next, followed as a user would: by running the commands that it prints."""

import asyncio
import json
import shlex
from functools import partial

import pytest
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.evaluation.gate import run as gate_module
from rftkit.evaluation.gate.recommendation import first_gate_command, recommend
from rftkit.evaluation.gate.saved import latest_report, report_files
from tests.support.fake_vllm import FakeVllm
from tests.support.gating import gated, gating, trained_run
from tests.support.routing import sure

CONFIG = """
model = "scripted"
tasks = {train = "train.jsonl", validation = "validation.jsonl", test = "test.jsonl"}
"""
ONES = ["1"] * 20


def advice_of(command):
    """The headline that a gate's command ends with, and the commands under it."""
    done = CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False)
    headline, *rest = done.stdout.rpartition("\n\n")[2].splitlines()
    return headline.partition(".")[0], [line.strip() for line in rest if line.startswith("  ")]


def test_its_commands_lead_from_a_fail_to_a_canary(tmp_path, monkeypatch):
    project = tmp_path / "my project"
    project.mkdir()
    asyncio.run(trained_run(project))
    (project / "rft.toml").write_text(CONFIG)
    rows = (json.dumps({"prompt": str(n)}) for n in range(24, 48))
    (project / "validation.jsonl").write_text("\n".join(rows))
    monkeypatch.chdir(tmp_path)
    with gating(project) as made:
        made.answer([sure(0.9, "1"), sure(0.1, "0")] * 24, ["1"] * 48)
        made.test_tasks({"prompt": str(n)} for n in range(24))
        scripted = partial(gate_module.gate, agent=made.agent(), backends=made.backends)
        monkeypatch.setattr(gate_module, "gate", scripted)
        run = "'my project' --run-dir 'my project/run'"

        headline, (cascade, train, again) = advice_of(f"rftkit eval {run} --gate 0.2 --price 2,10")
        assert headline == "Do not switch yet"
        assert train == f"rftkit train {run}"
        assert again == f"rftkit eval {run} --gate 0.2 --price 2,10"

        headline, (export, served) = advice_of(cascade)
        assert headline == "Route part of the traffic"
        assert export == "rftkit export 'my project/run' --format merged -o my-model --step 1"

        with FakeVllm(made.vllm.respond, models=["shipped"]) as server:
            headline, (variables, summary) = advice_of(served.replace("SERVER_URL", server.url))
    assert (headline, summary) == (
        "Route part of the traffic",
        "rftkit transcripts summary captured",
    )
    assert shlex.split(variables) == [
        "export",
        f"RFT_ROUTE_URL={server.url}",
        "RFT_ROUTE_MODEL=shipped",
        "RFT_ROUTE_CONFIDENCE=0.9",
        "RFT_ROUTE_SHARE=0.1",
        "RFT_CAPTURE=captured",
    ]


@pytest.mark.parametrize(
    ("tuned", "choice", "first"),
    [
        (ONES, "switch", "Export these weights."),
        (ONES[:3], "wait", "Add tasks to tasks.test"),
        (["0"] * 20, "wait", "Make the model better"),
        (["outage"] * 5 + ONES[5:], "wait", "Mend what stood in the way"),
    ],
)
async def test_each_verdict_has_its_own_next_step(folder, tuned, choice, first):
    advice = recommend(await gated(folder, tuned, ONES), folder / "run")
    assert advice.choice == choice
    assert advice.actions[0].text.startswith(first)


@pytest.mark.parametrize("config", ["example/rft.toml", "project/rft.toml"])
def test_a_first_gates_command_finds_the_config(tmp_path, monkeypatch, config):
    (tmp_path / config).parent.mkdir()
    (tmp_path / config).touch()
    monkeypatch.chdir(tmp_path)
    recorded = {"tasks": {"train": str(tmp_path / "example" / "train.jsonl")}}
    command = first_gate_command(tmp_path / "project" / "runs" / "one", recorded)
    assert command == f"rftkit eval {config} --run-dir project/runs/one --gate 0.05"


async def test_a_damaged_report_does_not_bring_back_an_older_pass(folder):
    passed = await gated(folder, ONES, ONES)
    assert latest_report(folder / "run", passed.policy_step) == passed
    await gated(folder, ["0"] * 20, ONES, fresh=True)
    list(report_files(folder / "run").values())[-1].write_text("{")
    assert latest_report(folder / "run", passed.policy_step) is None
