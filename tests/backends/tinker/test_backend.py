"""Tinker's cookbook caps transformers below the embedded backend's, so it has an environment."""

import subprocess

import pytest
import torch

from tests.support import ROOT
from tests.support.peers import python_with


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_tinker_backend_in_its_own_environment():
    same_torch = f"torch=={torch.__version__.partition('+')[0]}"  # which uv already has
    for_tests = "peft", "llguidance", "pytest-asyncio", "pytest-timeout"
    python = python_with("tinker", "--editable", f"{ROOT}[tinker]", same_torch, *for_tests)
    # For their chat templates and recorded replies alone.
    python_with("tinker", "--no-deps", "trl==1.20.0", "canitoolcall==0.1.1")
    subprocess.run(
        [python, "-m", "pytest", "-q", "tests/backends/tinker/cases.py"], cwd=ROOT, check=True
    )
