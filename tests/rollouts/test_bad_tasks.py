"""A task that kills its worker is found and named, and the other tasks train."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import urllib3

from rftkit.errors import RunError
from rftkit.records import Slot
from rftkit.rollouts.quarantine import Quarantine
from rftkit.training.run import run
from tests.support.documents import ROOT
from tests.support.hosts import HOSTS
from tests.support.training import config_for, prompts_of, trajectories, warnings_of

AGENT = """
import json, os, random, time, urllib.request
from rftkit import current_rollout, rft_handler

@rft_handler
def handler(payload):
    rollout, prompt = current_rollout(), payload["prompt"]
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": prompt}]}).encode()
    url = f"{payload['model_endpoint']}/rollout/{payload['metadata']['rolloutId']}/v1"
    urllib.request.urlopen(f"{url}/chat/completions", body).read()
    if prompt == "bad":
        os._exit(int(os.environ.get("STATUS", 1)))
    if prompt == "once" and not os.path.exists(mark := __file__ + ".died"):
        open(mark, "w").close()
        os._exit(1)
    time.sleep(0.3)
    return {"reward": random.random()}
"""
PROMPTS = [*"abc", "bad", *"defg"]


@pytest.fixture
def go(tmp_path, backend):
    async def go(prompts, steps=1, **agent):
        agent = {"target": f"{tmp_path / 'agent.py'}:handler", "processes": 2, **agent}
        config = config_for(tmp_path, prompts, agent=agent, train={"steps": steps})
        return await run(config, tmp_path / "run", backend, None)

    (tmp_path / "agent.py").write_text(AGENT)
    return go


async def test_the_other_seven_train_and_are_left_in_peace_afterwards(go, backend, tmp_path):
    summary = await go(PROMPTS, steps=2)

    for batch in backend.batches:
        assert sorted(prompts_of(batch)) == list("abcdefg")
        assert {len(group) for group in batch} == {4}
    for step in summary.steps:
        (warning,) = (text for text in warnings_of(step) if "worker_died" in text)
        (line,) = (each for each in warning.splitlines() if "no other task's rollouts" in each)
        assert "exited with status 1" in line and "train.jsonl, line 4.)" in line
        assert "agent.target is up" not in warning
    later = Counter(t.rollout.slot.task_id for t in trajectories(tmp_path, step=2))
    *innocent, guilty = sorted(later.values())
    assert innocent == [4] * 7 and guilty <= 8


async def test_a_death_by_chance_costs_no_rollout(go, backend):
    summary = await go(["a", "once", "b"], retries=1)
    assert [len(group) for group in backend.batches[0]] == [4, 4, 4]
    assert "no other task's rollouts" not in "".join(warnings_of(summary.steps[0]))


async def test_with_no_retries_nothing_is_run_twice(go, tmp_path):
    with pytest.raises(RunError, match="worker_died"):
        await go(["bad"], retries=0)
    assert len(trajectories(tmp_path)) == 4


@pytest.mark.full
async def test_on_ray(go, backend, tmp_path):
    with HOSTS["ray"]("agent.py:handler", tmp_path) as table:
        await go(PROMPTS[2:5], ray_address=table["ray_address"])
    assert sorted(prompts_of(backend.batches[0])) == ["c", "d"]


@contextmanager
def supervised_worker(folder):
    """`rftkit worker`, started again whenever it ends, as an orchestrator would."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    loop = 'while :; do "$0" -m rftkit worker agent.py:handler --port "$1"; done'
    command = ["sh", "-c", loop, sys.executable, str(port)]
    with subprocess.Popen(command, cwd=folder, process_group=0) as shell:
        try:
            url = f"http://127.0.0.1:{port}"
            urllib3.request(
                "GET",
                f"{url}/health",
                retries=urllib3.Retry(200, backoff_factor=0.1, backoff_max=0.1),
            )
            yield url
        finally:
            os.killpg(shell.pid, signal.SIGKILL)


async def test_behind_a_url(go, backend, tmp_path):
    with supervised_worker(tmp_path) as url:
        summary = await go(PROMPTS[2:5], target=url, processes=None, concurrency=6)
    assert sorted(prompts_of(backend.batches[0])) == ["c", "d"]
    lines = "".join(warnings_of(summary.steps[0])).splitlines()
    assert ["train.jsonl, line 2.)" in line for line in lines if "no other task's" in line] == [
        True
    ]


async def test_without_spare_workers_a_cell_runs_beside_nothing_else():
    async def attempt(cell):
        async with quarantine.entering(cell):
            inside.append(cell)
            await asyncio.sleep(0.01)
            company.append(set(inside))
            inside.remove(cell)

    quarantine, inside, company = Quarantine(0), [], []
    await asyncio.gather(*map(attempt, [None, "a", "b", None, "a", None]))
    assert sorted(map(len, company)) == [1] * 6


def test_a_task_that_was_only_unlucky_is_let_out_again():
    quarantine, slot = Quarantine(2), Slot("task", "train", 1, 0, 0)
    quarantine.after_death(slot, quarantine.after_death(slot, None))
    for _ in range(32):
        assert quarantine.first_cell("task") == "task"
        quarantine.survived("task")
    assert quarantine.first_cell("task") is None


def test_an_exit_inside_the_trainer_is_not_taken_for_success(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    program = f"""
import asyncio, pathlib
from tests.support.fake_vllm import FakeVllm
from tests.support.documents import ROOT
from tests.support.training import ScriptedBackend, run_with
with FakeVllm() as vllm:
    folder, agent = pathlib.Path({str(tmp_path)!r}), {{"target": "{tmp_path}/agent.py:handler"}}
    asyncio.run(run_with(folder, ScriptedBackend(vllm), None, "bad", agent=agent))
"""
    variables = os.environ | {"STATUS": "0", "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert done.returncode == 1
    assert b"os._exit(0) was called in the trainer's process" in done.stderr
    assert b"Set agent.processes" in done.stderr
