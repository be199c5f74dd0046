"""The simulated GPU changes torch for good, so its cases run in a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.mark.timeout(600)
@pytest.mark.full
def test_the_embedded_backend_on_a_simulated_gpu():
    cases = Path(__file__).with_name("simulated_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", cases]
    subprocess.run(command, cwd=ROOT, check=True)
