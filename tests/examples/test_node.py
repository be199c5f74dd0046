"""The Node example, with the real `openai` package from npm."""

import shutil
import subprocess
from statistics import fmean

import pytest

from rftkit.config.loading import load_config
from rftkit.records import Cause
from rftkit.training import train
from rftkit.training.diagnostics.preflight import check
from tests.support import ROOT
from tests.support.dispatch import rigged
from tests.support.fake_vllm import Error, FakeVllm

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder, left_out = tmp_path_factory.mktemp("node"), shutil.ignore_patterns("runs", "node_*")
    shutil.copytree(ROOT / "examples/node", folder, ignore=left_out, dirs_exist_ok=True)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
    return folder


@pytest.mark.timeout(1200)
async def test_smollm2_learns_through_a_script_that_knows_nothing_of_rftkit(project):
    summary = await train(load_config(project, ["backend.threads=1", "backend.device=cpu"]))

    rewards = [step.reward_mean for step in summary.steps]
    assert "rft" not in (project / "agent.js").read_text().lower()
    assert not any(step.failures for step in summary.steps)
    assert fmean(rewards[-3:]) > fmean(rewards[:3])
    assert summary.evals[-1].pass_at_1 >= summary.evals[0].pass_at_1 + 0.15


@pytest.mark.parametrize(
    ("status", "cause"),
    [(429, Cause.ENVIRONMENT_ERROR), (503, Cause.ENVIRONMENT_ERROR), (400, Cause.AGENT_ERROR)],
)
async def test_the_packages_errors_from_another_provider(project, tmp_path, status, cause):
    with FakeVllm(lambda _: Error(status)) as provider:
        command = ["env", f"OPENAI_BASE_URL={provider.url}", "node", "agent.js"]
        async with rigged(tmp_path, root=project, command=command) as rig:
            failure = (await rig.run()).outcome
            provider.__exit__()
            unreachable = (await rig.run()).outcome

    assert failure.cause is cause and f"Error: {status} " in failure.error[:100]
    assert unreachable.cause is Cause.ENVIRONMENT_ERROR


async def test_the_audit_finds_no_flaw_in_its_grader(project, backend):
    """Its answers are in its prompts, rightly: the task is to extract them."""
    report = await check(load_config(project), backends=lambda *_: backend)
    assert report.audit.rollouts >= 32 and report.audit.flaws == []
