"""The keys of `rftkit show --json`, against a run that 0.1.0 stored and against the docs."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

from rftkit.cli.app import app
from tests.support import ROOT
from tests.support.documents import table_rows
from tests.support.training import run_with, varied

PAGE = ROOT / "docs" / "run-folder.md"
BOOKKEEPING = {"identity", "last_batch", "rules", "warnings"}


def shown(run_dir):
    done = CliRunner().invoke(app, ["show", str(run_dir), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def parts_of(run):
    return {"The run": run, "A step": run["steps"][0], "A validation": run["evals"][0]}


def documented(part, *stable):
    rows = [row for row in table_rows(PAGE, f"### {part}") if row[1] in stable]
    return {key for row in rows for key in re.findall(r"`(\w+)`", row[0])}


@pytest.fixture
def released(tmp_path):
    """What 0.1.0 printed for the run that it stored in `old`: its rows, and `adapter`."""
    (tmp_path / "old").mkdir()
    with closing(sqlite3.connect(tmp_path / "old" / "store.db")) as db:
        db.executescript((ROOT / "tests/support/format_1.sql").read_text())
        run = {key: json.loads(value) for key, value in db.execute("SELECT * FROM run")}
        for table in ("steps", "evals"):
            run[table] = [json.loads(text) for (text,) in db.execute(f"SELECT record FROM {table}")]
    return run | {"adapter": None}


async def test_a_new_run_has_the_first_releases_keys_and_types(released, tmp_path, backend):
    await run_with(tmp_path, backend, varied(), validation="v")
    new = parts_of(shown(tmp_path / "run"))

    for part, old in parts_of(released).items():
        promised = {key: value for key, value in old.items() if key not in BOOKKEEPING}
        assert set(promised) <= set(new[part])
        types = {key: type(value) for key, value in promised.items() if value is not None}
        assert {key: type(new[part][key]) for key in types} == types
        assert set(promised) <= documented(part, "Yes")
    for part in ("A step", "A validation"):
        assert set(new[part]) <= documented(part, "Yes", "No")


def test_a_run_of_the_first_release_shows_the_values_that_it_did(released, tmp_path):
    now = parts_of(shown(tmp_path / "old"))
    released["status"] = "killed"  # It has no writer, and was stored as collecting.
    for part, old in parts_of(released).items():
        stable = set(old) - BOOKKEEPING - {"steps", "evals"}
        assert {key: now[part][key] for key in stable} == {key: old[key] for key in stable}
