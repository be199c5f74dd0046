from pathlib import Path

import tomllib
from typer.testing import CliRunner

from rftkit.cli.app import app


def test_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = CliRunner().invoke(app, ["--version"])
    assert (done.exit_code, done.output) == (0, f"rftkit {project['version']}\n")
