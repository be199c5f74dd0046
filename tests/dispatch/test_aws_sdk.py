"""An agent decorated by AWS's own SDK, in an environment that has no rftkit."""

import subprocess
import sysconfig

import pytest

from rftkit.dispatch import Replied
from rftkit.records import Cause
from tests.support import ROOT
from tests.support.dispatch import AGENTS, rigged
from tests.support.hosts import listening, worker
from tests.support.peers import python_with

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

TARGET = "aws_real.py:handler"


@pytest.fixture(scope="module")
def python():
    return python_with("sagemaker-alone", "sagemaker-train==1.27.0")


@pytest.fixture(scope="module")
def with_rftkit(python, tmp_path_factory):
    """An import path on which AWS's environment finds rftkit and its dependencies last."""
    folder = tmp_path_factory.mktemp("site")
    ours = [str(ROOT / "src"), str(ROOT / "adapters"), sysconfig.get_path("purelib")]
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.path += {ours!r}")
    return {"PYTHONPATH": str(folder)}


async def check(folder, **table):
    async with rigged(folder, **table) as rig:
        ended = await rig.run()
        failed = await rig.run(**{"raise": "boom"})

    assert (ended.outcome, ended.rollout.rewards, len(ended.turns)) == (Replied([0.5]), [0.5], 1)
    assert failed.outcome.cause is failed.rollout.failure.cause is Cause.AGENT_ERROR
    assert "boom" in failed.outcome.error
    assert failed.rollout.rewards is None


async def test_in_its_own_environment(tmp_path, python):
    probe = subprocess.run([python, "-c", "import rftkit"], capture_output=True, text=True)
    assert "No module named 'rftkit'" in probe.stderr
    await check(tmp_path, target=TARGET, python=str(python))


async def test_over_http(tmp_path, python, with_rftkit):
    with worker(TARGET, AGENTS, python=python, env=with_rftkit) as process:
        await check(tmp_path, target=process.address)


def test_in_process(tmp_path, python, with_rftkit):
    trainer = f"""
import asyncio, pathlib, sys, types
tests = sys.modules["tests"] = types.ModuleType("tests")
tests.__path__ = [{str(AGENTS.parents[1])!r}]
from tests.dispatch.test_aws_sdk import TARGET, check
asyncio.run(check(pathlib.Path({str(tmp_path)!r}), target=TARGET))
print("passed")
"""
    with listening(python, "-c", trainer, env=with_rftkit) as process:
        assert "passed" in [process.address, *process.stdout.read().split()]
