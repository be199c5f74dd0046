"""Small things that happen to real runs."""

import asyncio
import gzip
import json
import re
import resource
import sqlite3
import subprocess
import sys

import pytest

from rftkit import rft_handler
from rftkit.dispatch import AgentSettings
from rftkit.errors import RunError
from rftkit.records import Cause, Status
from rftkit.rollouts.services import _within_the_tunnel
from rftkit.sdk.endpoints import is_sagemaker
from rftkit.store import Store
from rftkit.store.rollouts import Recorder
from rftkit.ui.runs import Run
from tests.support.documents import ROOT
from tests.support.peers import python_with
from tests.support.runtime import running
from tests.support.training import ask, recorded, run_with, trajectories

GOOGLE_KEY = "AIza" + "x" * 35


async def test_a_rollout_killed_before_its_reward_is_interrupted_but_a_settled_one_stays(tmp_path):
    async with running(tmp_path / "run") as harness:
        waiting, settled = await harness.open(), await harness.open()
        for live in (waiting, settled):
            assert (await harness.complete(live)).status == 200
        await harness.runtime.settle(settled)
    with Store.read(tmp_path / "run") as store:
        shown = [
            Run("run", store).failure(store.trajectory(x.id)).cause for x in (waiting, settled)
        ]
    assert shown == [Cause.INTERRUPTED, Cause.NO_MODEL_CALL]
    async with running(tmp_path / "run") as harness:
        assert harness.store.rollout(waiting.id).failure.cause is Cause.INTERRUPTED
        assert harness.store.rollout(settled.id).status is Status.READY


async def test_a_failed_write_is_the_only_thing_said(tmp_path, backend, monkeypatch, caplog):
    def full(db):
        raise sqlite3.OperationalError("database or disk is full")

    @rft_handler
    async def agent(payload):
        await ask("Hi")
        return {"reward": 1}

    monkeypatch.setattr(Recorder, "update_rollout", lambda self, *_: self._writer.submit(full))
    with pytest.raises(RunError, match=r"Could not write to .*disk is full"):
        await run_with(tmp_path, backend, agent)
    await asyncio.sleep(0.2)
    assert "NOT delivered" not in caplog.text


async def test_secrets_in_urls_and_googles_keys_are_not_stored(tmp_path, backend):
    @rft_handler
    async def agent(payload):
        raise ValueError(
            "postgres://app:hunter2@db/orders, https://maps.example/v1?q=1&key=opensesame and "
            + GOOGLE_KEY
        )

    judge = {"model": "openai/judge", "api_base": "http://me:hunter2@127.0.0.1:9/v1"}
    with pytest.raises(RunError):
        await run_with(tmp_path, backend, agent, agent={"retries": 0}, judge=judge)
    error = trajectories(tmp_path)[0].rollout.failure.error
    assert (
        "postgres://app:[hidden]@db/orders, https://maps.example/v1?q=1&key=[hidden] and" in error
    )
    stored = json.dumps(recorded(tmp_path).record) + error
    assert "me:[hidden]@127.0.0.1" in stored
    assert not any(secret in stored for secret in ("hunter2", "opensesame", GOOGLE_KEY))


@pytest.mark.full
def test_a_gzip_past_the_limit_is_refused_in_little_memory(tmp_path):
    (tmp_path / "tasks.csv.gz").write_bytes(gzip.compress(b"a\n" * 2**25) * 33)
    program = "from rftkit.tasks.sources import read_rows; read_rows('tasks.csv.gz')"
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1_500_000_000,) * 2),
    )
    assert b"holds more than 2 GiB" in done.stderr.splitlines()[-1]


def test_sagemakers_fips_host_is_sagemakers():
    assert is_sagemaker("https://job-runtime.sagemaker-fips.us-east-1.api.aws")
    assert not is_sagemaker("https://job-runtime.sagemaker-fake.us-east-1.api.aws")


@pytest.mark.parametrize(
    ("url", "asked", "used"),
    [
        ("https://a-b.trycloudflare.com", 256, 150),
        ("https://a-b.trycloudflare.com", 64, 64),
        ("https://train.example.com", 256, 256),
    ],
)
def test_a_quick_tunnel_is_not_overfilled(url, asked, used):
    said = []
    assert (
        _within_the_tunnel(AgentSettings(concurrency=asked), url, said.append).concurrency == used
    )
    assert bool(said) == (used < asked)


@pytest.mark.full
def test_the_oldest_typer_that_is_allowed_works():
    floor = re.search(r'"typer>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    python = python_with("oldest-typer", "--editable", f"{ROOT}[worker]", f"typer=={floor}")
    for words in (["--help"], ["worker", "--help"], ["worker"]):
        done = subprocess.run([python, "-m", "rftkit", *words], capture_output=True)
        assert b"Usage" in done.stdout + done.stderr and b"Traceback" not in done.stderr
