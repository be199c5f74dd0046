"""The adapters' tests again, at both ends of the supported ranges of the clients and of Python."""

import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.test_wheel import python_310


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("clients", "interpreter"),
    [
        (["openai==2.14.0", "anthropic==0.75.0"], python_310),
        (["openai>=3,<4", "anthropic<3"], lambda: sys.executable),
    ],
    ids=["oldest", "newest"],
)
def test_the_adapter_works_with(clients, interpreter, tmp_path):
    uv, python = [sys.executable, "-m", "uv"], tmp_path / "bin" / "python"
    subprocess.run([*uv, "venv", "-q", "--python", interpreter(), tmp_path], check=True)
    packages = [ROOT, *clients, "boto3", "pytest", "pytest-asyncio", "pytest-timeout"]
    subprocess.run([*uv, "pip", "install", "-q", "--python", python, *packages], check=True)

    files = ["tests/adapters/test_openai.py", "tests/adapters/test_every_adapter.py"]
    only = "test_openai.py or openai_client or azure_client or anthropic_ or bedrock_"
    run = subprocess.run(
        [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", only, *files],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )

    assert run.returncode == 0, run.stdout[-6000:]
