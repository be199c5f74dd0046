"""The built wheel, alone on the oldest Python that the SDK supports."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sdk.service import Service

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]

AGENT = """
import asyncio, json, sys
import rftkit

@rftkit.rft_handler
def sync(payload):
    rftkit.emit_reward(0.5)
    return 1

@rftkit.rft_handler
async def streaming(request):
    yield {"reward": request.instance["score"]}

async def main(first, second):
    sync(first)
    async for _ in streaming(rftkit.RolloutRequest(**second)):
        pass

asyncio.run(main(*json.loads(sys.argv[1])))
print(json.dumps({"version": sys.version_info[:2], "names": [
    name for name in rftkit.__all__ if getattr(rftkit, name)
]}))
"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def python_310():
    """uv knows its own interpreters and those on the path, but not pyenv's inactive ones."""
    if shutil.which("pyenv"):
        versions = Path(output_of("pyenv", "root").strip()) / "versions"
        for python in versions.glob("3.10.*/bin/python"):
            return python
    return "3.10"


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output_of(*UV, "build", "--wheel", "--out-dir", folder, ROOT)
    output_of(*UV, "venv", "--no-project", "--python", python_310(), folder / "venv")
    output_of(*UV, "pip", "install", "--python", folder / "venv", *folder.glob("*.whl"))
    return folder / "venv"


def test_the_base_install_is_small(venv):
    listed = json.loads(output_of(*UV, "pip", "list", "--python", venv, "--format", "json"))
    names = {package["name"] for package in listed}
    size = sum(file.stat().st_size for file in (venv / "lib").rglob("*") if file.is_file())

    assert "rftkit" in names
    assert len(names) <= 15
    assert size <= 30_000_000
    assert not names & {"torch", "openpipe-art", "botocore"}


def test_rollouts_run_with_nothing_else_installed(venv):
    import rftkit

    with Service() as service:
        payloads = [service.payload("r1"), service.payload("r2", instance={"score": 2})]
        environment = {"RFT_ALLOWED_ENDPOINTS": service.url}
        command = [venv / "bin/python", "-I", "-c", AGENT, json.dumps(payloads)]
        printed = json.loads(output_of(*command, env=environment))

    assert printed == {"version": [3, 10], "names": rftkit.__all__}
    assert service.rewards == {"r1": [[1.5]], "r2": [[2.0]]}


@pytest.mark.parametrize("extra", ["openai", "strands", "langchain", "litellm"])
def test_an_adapter_without_its_framework_names_the_extra(extra, venv):
    command = [venv / "bin/python", "-I", "-c", f"import rftkit_adapters.{extra}"]

    error = subprocess.run(command, capture_output=True, text=True).stderr

    assert error.strip().endswith(f"pip install 'rftkit[{extra}]'")


def test_importing_the_sdk_loads_nothing_heavy():
    """Checked here, where all of these are installed."""
    loaded = output_of(sys.executable, "-c", "import rftkit, sys; print(*sys.modules)").split()

    assert not {"torch", "art", "botocore", "pydantic", "openai", "numpy"} & set(loaded)
