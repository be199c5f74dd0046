"""Other projects' SDKs and programs, each in an environment of its own."""

import shutil
import subprocess
import sys

from uv import find_uv_bin

from tests.support import ROOT

PEERS = ROOT / ".venv" / "peers"


def python_with(name, *requirements):
    python = PEERS / name / "bin" / "python"
    uv = [find_uv_bin(), "--quiet"]
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, PEERS / name], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, *requirements], check=True)
    return python


def program(name, package):
    """A program on the PATH, or else conda-forge's build of it."""
    installed = PEERS / name / "bin" / name
    if found := shutil.which(name) or shutil.which(installed):
        return found
    assert shutil.which("micromamba"), f"This test needs {name}, or micromamba to install it."
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", PEERS / name]
    subprocess.run([*create, "--channel", "conda-forge", package], check=True)
    return installed
