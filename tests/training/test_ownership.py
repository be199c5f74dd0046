"""A run writes only to its own folder, and names what is damaged in it."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from typer.testing import CliRunner

from rftkit.backends import Checkpoints
from rftkit.cli.app import app
from rftkit.config.loading import load_config, run_folder
from rftkit.errors import RunError, UsageError
from rftkit.records import Policy, Sampling
from rftkit.store import Store
from rftkit.training.run import run
from tests.support import shipping
from tests.support.documents import ROOT
from tests.support.runtime import running
from tests.support.training import CheckpointingBackend, config_for, recorded, run_with, varied
from tests.training.test_chaos import wait_until


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("event", ["deleted", "emptied", "moved", "store deleted"])
async def test_a_trainer_that_loses_its_folder_stops_and_makes_nothing(tmp_path, vllm, event):
    folder = tmp_path / "run"
    backend, left = CheckpointingBackend(vllm, folder), []

    async def lose_it(prompt):
        if backend.step == 1 and not left:
            if event == "store deleted":
                (folder / "store.db").unlink()
            else:
                folder.rename(tmp_path / "moved") if event == "moved" else shutil.rmtree(folder)
            if event == "emptied":
                folder.mkdir()
            left.append(set(folder.rglob("*")))

    with pytest.raises(RunError, match="was deleted, moved or replaced"):
        await run_with(tmp_path, backend, varied(lose_it), train={"steps": 3})
    assert set(folder.rglob("*")) <= left[0]
    assert folder.exists() == (event in ("emptied", "store deleted"))


def test_a_backend_leaves_alone_the_run_that_took_its_place(tmp_path):
    def write(checkpoints, step):
        with checkpoints.writing(step) as folder:
            (folder / "weights").write_text(str(id(checkpoints)))

    with Store.open(tmp_path / "run"):
        write(old := Checkpoints(tmp_path / "run"), 0)
        shutil.rmtree(tmp_path / "run")
        with Store.open(tmp_path / "run"):
            write(Checkpoints(tmp_path / "run"), 5)
            before = contents(tmp_path / "run" / "checkpoints")
            for act in (lambda: write(old, 1), lambda: old.keep_only([]), lambda: old.link("b", 5)):
                with pytest.raises(RunError, match="was deleted, moved or replaced"):
                    act()
            assert contents(tmp_path / "run" / "checkpoints") == before


@pytest.fixture
def project(tmp_path, tmp_path_factory):
    """A copy of a finished run of a real model, with an agent that its config can name."""
    folder = tmp_path / "project"
    shutil.copytree(shipping.trained_project(tmp_path_factory), folder, symlinks=True)
    (folder / "agent.py").write_text(
        f"import os, sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        "os.chdir(os.path.dirname(os.path.abspath(__file__)))\n"
        "from tests.support.shipping import agent"
    )
    return folder


async def resumed(project, *overrides, run_dir=None):
    config = load_config(project, ["train.steps=4", *overrides])
    folder = run_folder(config, run_dir)
    return await run(config, folder, shipping.in_this_process(config, folder), shipping.agent)


@pytest.mark.full
async def test_a_suspended_trainer_wakes_beside_a_newer_run(project):
    """Its agent also changes the working folder, under a run whose path is relative."""
    command = [sys.executable, "-m", "rftkit", "train", "project", "--run-dir", "run", "--no-ui"]
    command += ["--set", "agent.target=agent.py:agent", "--set", "train.steps=10000"]
    folder = project.parent / "run"
    with psutil.Popen(command, cwd=project.parent, stderr=subprocess.PIPE, text=True) as old:
        try:
            wait_until(lambda: (folder / "latest").resolve().name not in ("latest", "0000"))
            assert (folder / "best" / "adapter_config.json").is_file()
            assert not (project / "run").exists()
            old.send_signal(signal.SIGSTOP)
            shutil.rmtree(folder)
            await resumed(project, run_dir=folder)
            with Store.open(folder) as newer:  # whose log must outlive the old trainer too
                await newer.set_run(mark=1)
                before = contents(folder / "checkpoints"), sorted(folder.iterdir())
                old.send_signal(signal.SIGCONT)
                said = old.communicate(timeout=120)[1]
                assert (contents(folder / "checkpoints"), sorted(folder.iterdir())) == before
        finally:
            if old.poll() is None:
                old.kill()
    assert old.returncode == 1
    assert "was deleted, moved or replaced" in said.splitlines()[-1]
    summary = recorded(project.parent)
    assert (summary.status, len(summary.steps), summary.record["mark"]) == ("completed", 4, 1)


async def test_no_path_follows_the_working_folder(tmp_path, vllm, monkeypatch):
    async def wander(prompt):
        os.chdir(tmp_path / "elsewhere")

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    config = config_for(tmp_path, train={"steps": 2})
    folder = run_folder(config, "run")
    summary = await run(config, folder, CheckpointingBackend(vllm, folder), varied(wander))
    assert summary.adapter.resolve() == tmp_path / "run" / "checkpoints" / "0002"
    assert not list((tmp_path / "elsewhere").iterdir())


async def test_a_link_that_cannot_be_made_is_an_error(tmp_path, vllm):
    (tmp_path / "run" / "best" / "mine").mkdir(parents=True)
    with pytest.raises(RunError, match=r"Cannot make the link .*best"):
        await run_with(tmp_path, CheckpointingBackend(vllm, tmp_path / "run"), varied())
    assert (tmp_path / "run" / "best" / "mine").is_dir()


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def halve_alpha(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 8}))


def without_checksums(folder):
    manifest = json.loads((folder / "rftkit.json").read_text())
    del manifest["sha256"]
    (folder / "rftkit.json").write_text(json.dumps(manifest))


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)))
    return result.exception and str(result.exception)


@pytest.mark.parametrize(
    ("name", "harm", "is_old"),
    [
        ("adapter_model.safetensors", cut_short, False),
        ("adapter_model.safetensors", flip_a_bit, False),
        ("adapter_model.safetensors", cut_short, True),
        ("adapter_model.safetensors", os.remove, True),
        ("adapter_config.json", cut_short, True),
        ("adapter_config.json", halve_alpha, False),
        ("optimizer.safetensors", flip_a_bit, False),
        ("optimizer.safetensors", cut_short, True),
        ("optimizer.safetensors", os.remove, True),
        ("rftkit.json", cut_short, False),
    ],
)
async def test_a_damaged_checkpoint_is_named_with_the_way_back(project, name, harm, is_old):
    folder = project / "runs" / "default"
    latest = (folder / "latest").resolve()
    if is_old:
        without_checksums(latest)
    harm(latest / name)
    before = contents(folder / "checkpoints")
    with pytest.raises(UsageError, match=f"{latest / name} is (missing or )?damaged") as refusal:
        await resumed(project)
    assert contents(folder / "checkpoints") == before

    way_back = str(refusal.value).rpartition("--set ")[2]
    is_usable = name.startswith("optimizer")
    assert way_back == f"train.init_adapter={latest if is_usable else latest.with_name('0002')}"
    export = "export", folder, "--format", "adapter", "-o", project / "out"
    if not is_usable:
        for words in (export, ("serve", "--run-dir", folder, "--port", 0)):
            said = command(*words, "--step", "latest")
            assert f"{latest / name} is" in said and said.rstrip(".").endswith(" 2")
        assert not (project / "out").exists()
        with pytest.raises(UsageError, match=f"{name} is .*another checkpoint"):
            await resumed(project, f"train.init_adapter={latest}", run_dir=project / "new")
    assert command(*export, "--step", "latest" if is_usable else 2) is None


async def test_a_damaged_best_is_named_and_can_be_left_behind(tmp_path, vllm):
    async def go(steps):
        backend = CheckpointingBackend(vllm, tmp_path / "run")
        tables = {"validation": "v", "train": {"steps": steps}, "eval": {"every": 1}}
        return await run_with(tmp_path, backend, varied(), **tables)

    await go(1)
    with Store.open(tmp_path / "run") as store:
        first = store.evals()[0]
        best = Checkpoints(tmp_path / "run")
        if 0 not in best.steps():
            shutil.copytree(best.path(1), best.path(0))
        first.ranking["earned"] = 100
        await store.add_eval(first)
    cut_short(best.path(0) / "weights")
    with pytest.raises(UsageError, match=r"0000/weights is damaged.*best checkpoint"):
        await go(2)
    best.path(0).rename(tmp_path / "aside")
    assert (await go(2)).adapter.resolve().name in ("0001", "0002")


def scribble(path):
    with closing(sqlite3.connect(path)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'turns'").fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 64)


@pytest.mark.parametrize("harm", [cut_short, scribble, lambda path: path.write_text("x" * 200)])
async def test_a_damaged_store_is_named_with_the_way_back(project, harm):
    folder = project / "runs" / "default"
    harm(folder / "store.db")
    before = contents(folder)
    advice = f"{folder / 'store.db'} is damaged.*init_adapter={folder / 'latest'}"
    with pytest.raises(UsageError, match=advice):
        await resumed(project)
    assert contents(folder) == before
    assert "store.db is damaged" in command("export", folder, "-o", project / "all.jsonl")


async def test_an_emptied_store_costs_no_checkpoint(tmp_path, vllm):
    await run_with(tmp_path, CheckpointingBackend(vllm, tmp_path / "run"), varied())
    (tmp_path / "run" / "store.db").write_bytes(b"")
    with pytest.raises(UsageError, match=r"Put back the store\.db"):
        await run_with(tmp_path, CheckpointingBackend(vllm, tmp_path / "run"), varied())
    assert Checkpoints(tmp_path / "run").steps() == [1]


async def test_a_recording_is_no_place_to_train(tmp_path, backend):
    async with running(tmp_path / "run") as harness:
        await harness.runtime.open_rollout(None, Policy("model", 0), Sampling())
    with pytest.raises(UsageError, match="`rftkit serve` recorded"):
        await run_with(tmp_path, backend, varied())
    assert "identity" not in recorded(tmp_path).record
