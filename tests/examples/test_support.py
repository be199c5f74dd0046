"""examples/support: its real agent, MCP server and teacher."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from rftkit.config.loading import load_config
from rftkit.evaluation.gate.run import gate
from rftkit.rollouts.outside import outside_model
from rftkit.store import Store
from rftkit.training.run import run
from tests.support import ROOT
from tests.support.documents import SHELLS, blocks, commands
from tests.support.gating import save_adapter
from tests.support.llama_cpp import gguf_of, llama_cpp_with, ollama_with
from tests.support.tiny_models import save_model

EXAMPLE = ROOT / "examples" / "support"


@pytest.fixture(scope="module")
def teacher():
    command = [sys.executable, EXAMPLE / "teacher.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()
        process.terminate()


def tasks_of(split):
    return list(map(json.loads, (EXAMPLE / f"{split}.jsonl").read_text().splitlines()))


async def test_the_teacher_passes_most_tasks_through_the_real_tools(
    tmp_path, backend, teacher, monkeypatch
):
    monkeypatch.setenv("SUPPORT_URL", teacher)
    settings = ["warm_start.max_tasks=24", "train.steps=0"]
    summary = await run(load_config(EXAMPLE, settings), tmp_path, backend, None)
    assert summary.evals[0].pass_at_1 == 0
    assert 16 <= summary.record["teacher"]["passed"] < 24
    assert summary.record["warm_start"]["transcripts"] == summary.record["teacher"]["passed"]
    replies = [turn.reply for batch in backend.supervised for turn in batch.turns]
    called = {call["function"]["name"] for each in replies for call in each.get("tool_calls", ())}
    assert {"get_status", "escalate"} < called
    assert any(each["content"] == "What is the order number?" for each in replies)

    save_adapter(tmp_path, backend.step)
    config, production = load_config(EXAMPLE, settings), outside_model("production")
    report = await gate(
        config, tmp_path, "best", production, 0.1, limit=12, backends=lambda *_: backend
    )
    assert (report.verdict, report.split, report.left_out) == ("fail", "test", {})
    assert report.production.success > 0.6 and report.production.prompt_tokens > 0


def test_no_order_or_prompt_is_in_two_splits():
    rows = [task for split in ("train", "validation", "test") for task in tasks_of(split)]
    for column in ("order", "prompt"):
        assert len({task[column] for task in rows}) == 490


@pytest.fixture(scope="module")
def trained(teacher, tmp_path_factory):
    """The folder of a run of the example, with its own config."""
    run_dir = tmp_path_factory.mktemp("support")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUPPORT_URL", teacher)
        patch.delenv("OMP_NUM_THREADS")
        assert rftkit("train", EXAMPLE, "--run-dir", run_dir, "--no-ui")[0] == 0
    return run_dir


def rftkit(*words):
    done = subprocess.run([sys.executable, "-m", "rftkit", *words], stdout=subprocess.PIPE)
    print(output := done.stdout.decode())
    return done.returncode, output


@pytest.mark.full
@pytest.mark.timeout(7200)  # It includes the whole run, beside another file's tests.
async def test_from_teacher_to_gate_with_production(trained, teacher, monkeypatch):
    monkeypatch.setenv("SUPPORT_URL", teacher)
    with Store.read(trained) as store:
        base, *later = store.evals()
    warm = next(each for each in later if each.warm_started)
    assert base.pass_at_1 < 0.1
    assert warm.pass_at_1 >= 0.8
    # The last weights and not the best, which would be the warm start's if GRPO did harm.
    assert later[-1].step > warm.step
    assert later[-1].pass_at_1 >= warm.pass_at_1 - 0.03
    report = await gate(load_config(EXAMPLE), trained, "best", outside_model("production"), 0.1)
    assert (report.verdict, len(report.tasks)) == ("pass", 200)


@contextmanager
def in_llama_cpp(run_dir, folder):
    """The URL of the run's export in a real llama.cpp server."""
    export = folder / "export"
    assert rftkit("export", run_dir, "--format", "merged", "-o", export)[0] == 0
    (folder / "ollama").mkdir()
    with ollama_with(export, folder / "ollama") as (_, command):
        gguf = gguf_of(command, folder)
    with llama_cpp_with(export, gguf, "--n-predict", "128") as url:
        yield f"{url}/v1"


def canary_after_gate(run_dir, url, folder, flags, customers):
    """Gates a cascade, and sends traffic through the unchanged agent by the printed variables."""
    options = ["--run-dir", run_dir, "--cascade", "--endpoint", url, "--price", "2,8"]
    status, output = rftkit("eval", EXAMPLE, *options, *flags)
    assert status == 0
    (printed,) = (line for line in output.splitlines() if "RFT_ROUTE_URL=" in line)
    variables = dict(each.split("=", 1) for each in shlex.split(printed)[1:])
    assert variables["RFT_ROUTE_URL"] == url
    captured, thumbs = folder / "captured", folder / "thumbs.csv"
    # A server on a CPU that is busy with other tests must not be taken for one that has hung.
    variables |= {"RFT_CAPTURE": str(captured), "RFT_ROUTE_TIMEOUT": "120", "RFT_ROUTE_SHARE": "1"}
    traffic = [sys.executable, EXAMPLE / "traffic.py", thumbs, str(customers)]
    subprocess.run(traffic, env=os.environ | variables, check=True)
    assert rftkit("transcripts", "feedback", captured, thumbs)[0] == 0
    return json.loads(rftkit("transcripts", "summary", captured, "--price=2,8", "--json")[1])


@pytest.mark.full
@pytest.mark.timeout(7200)
def test_its_cascade_is_gated_in_llama_cpp_and_then_serves(trained, teacher, tmp_path, monkeypatch):
    monkeypatch.setenv("SUPPORT_URL", teacher)
    monkeypatch.delenv("OMP_NUM_THREADS")
    with in_llama_cpp(trained, tmp_path) as url:
        # The server has one slot, so more rollouts at once would only queue.
        flags = ["--gate", "0.1", "--set", "agent.concurrency=2"]
        canary = canary_after_gate(trained, url, tmp_path, flags, customers=40)["canary"]
    routed = canary["arms"][0]
    assert (routed["arm"], routed["calls"], routed["failed"]) == ("routed", 40, 0)
    assert routed["reward"]["mean"] >= 0.7
    assert canary["kept"] > sum(canary["handed_over"].values())
    assert not {"error", "no_logprobs", "refused", "slow"} & canary["handed_over"].keys()
    assert canary["money"]["after"] < canary["money"]["before"] / 2


@pytest.mark.full
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("is_small", [True, False], ids=["small", "full-size"])
def test_the_loop_from_production_to_export(is_small, tmp_path, teacher, monkeypatch):
    """Runs the last commands of its README. The small one has random weights."""
    ignored = shutil.ignore_patterns("runs", "captured")
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "support", ignore=ignored))
    monkeypatch.setenv("SUPPORT_URL", teacher)
    monkeypatch.delenv("OMP_NUM_THREADS")
    last_block = blocks(*SHELLS, pages=[EXAMPLE / "README.md"])[-1]
    feedback, training, gating, exporting = commands(last_block)
    if is_small:
        model = save_model(tmp_path / "model", max_position_embeddings=4096)
        small = [f"model={model}", "sampling.max_tokens=4", "backend.threads=1"]
        small += ["train.steps=1", "train.groups_per_step=2", "warm_start.epochs=1"]
        flags = [f"--set={each}" for each in small]
        training, gating = training + flags, [*gating, *flags, "--limit=2"]

    traffic = [sys.executable, "traffic.py", "thumbs.csv", "6" if is_small else "240"]
    subprocess.run(traffic, env={**os.environ, "RFT_CAPTURE": "captured"}, check=True)
    (production,) = json.loads(rftkit(*feedback, "--json")[1])["models"]
    assert (production["model"], production["rated"]) == ("scripted", int(traffic[-1]))

    Path("server.py").rename("hidden.py")  # No tool can run now.
    assert rftkit(*training, "--no-ui")[0] == 0
    Path("hidden.py").rename("server.py")
    with Store.read("runs/replay") as store:
        assert store.steps()[0].supervised and store.steps()[-1].groups

    status, output = rftkit(*gating, "--json")
    report = json.loads(output)
    assert (status == 0) == (report["verdict"] == "pass") and report["split"] == "test"
    assert rftkit(*exporting)[0] == 0
    assert report["verdict"] in Path(exporting[-1], "README.md").read_text().lower()
    if not is_small:
        base = json.loads(rftkit("eval", "rft.toml", "--run-dir=runs/replay", "--json")[1])
        assert base["models"][0]["success"]["mean"] < 0.1
        assert report["tuned"]["success"] >= 0.7
