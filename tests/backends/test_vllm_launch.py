"""The server that the vllm backend starts: its command line, its failures and its end."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rftkit.backends import BackendSettings, LearnerSettings, create_backend, vllm
from rftkit.backends.vllm import guard
from rftkit.errors import RunError, UsageError
from tests.backends.contract import started

ROOT = Path(__file__).parents[2]


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return [sys.executable, "-m", "tests.backends.vllm_program", str(tmp_path / "started.json")]


@pytest.fixture
def create(llama, program, tmp_path):
    def create(*flags, create=vllm.create, **settings):
        command = [*program, *flags, "--polite"]
        settings = BackendSettings(kind="vllm", command=command, device="cpu", **settings)
        return create(llama, settings, LearnerSettings(lora_rank=20), tmp_path)

    return create


async def record_of(program):
    while not (Path(program[-1]).exists() and (text := Path(program[-1]).read_text())):
        await asyncio.sleep(0.05)
    return json.loads(text)


async def gone(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    async with asyncio.timeout(60):
        while any(map(runs, pids)):
            await asyncio.sleep(0.05)
    return True


async def test_it_is_started_for_the_run_and_stopped_with_it(create, program, llama):
    async with started(create("serve", "--tool_call_parser=pythonic", max_context=99)) as server:
        record = await record_of(program)
    line = " ".join(record["words"])
    for words in (f"serve {llama} ", "--max-lora-rank 32", "--max-model-len 99", "127.0.0.1"):
        assert words in line
    assert "hermes" not in line and server.serving.api_key not in line
    assert record["variables"]["VLLM_API_KEY"] == server.serving.api_key
    assert record["variables"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
    assert await gone(record["pids"])


@pytest.mark.parametrize(
    ("flag", "timeout", "message"),
    [("--crash", 200, "(?s)status 1.*infer device type"), ("--hang", 1, r"raise backend\.timeout")],
)
async def test_one_that_does_not_come_up_is_explained(create, program, flag, timeout, message):
    with pytest.raises(UsageError, match=message):
        async with started(create(flag, timeout=timeout)):
            pass
    if flag == "--crash":
        assert await gone((await record_of(program))["pids"])


@pytest.mark.parametrize("maker", [vllm.create, create_backend], ids=["here", "in a child"])
async def test_its_death_is_reported(create, program, maker):
    async with started(create(create=maker)) as server:
        pids = (await record_of(program))["pids"]
        psutil.Process(pids[0]).kill()
        with pytest.raises(RunError, match=r"(?s)status 137.*vllm\.log"):
            await asyncio.wait_for(server.driver.watch(), 20)
    assert await gone(pids)


async def test_one_that_ignores_sigterm_ends_when_its_starter_is_killed(program):
    holder = "import subprocess, sys; subprocess.Popen(sys.argv[1:], stdin=-1).wait()"
    command = [sys.executable, "-c", holder, sys.executable, guard.__file__, *program, "--hang"]
    with subprocess.Popen(command) as starter:
        pids = (await record_of(program))["pids"]
        starter.kill()
    assert await gone(pids)


@pytest.mark.full
async def test_it_ends_when_the_backends_process_is_killed(create, program):
    backend = create(create=create_backend)
    async with started(backend):
        backend._process.kill()
        assert await gone((await record_of(program))["pids"])
