"""benchmarks/gpu.py is run without a card, so that it still works on the day that there is one."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.documents import ROOT

STAGES = [
    "card",
    "planning",
    "parity",
    "sampling",
    "memory",
    "train",
    "sizing",
    "warm-start",
    "trl",
]


def benchmark(folder, *options, **variables):
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--output", folder / "out", *options]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | variables, stderr=subprocess.PIPE, text=True
    )
    return done, list(map(json.loads, (folder / "out").read_text().splitlines()))


@pytest.mark.full
@pytest.mark.timeout(900)
def test_every_stage_of_a_dry_run_passes(tmp_path):
    done, rows = benchmark(tmp_path, "--dry-run")
    assert done.returncode == 0, done.stderr
    assert [row["stage"] for row in rows if row.get("ended") == "passed"] == STAGES
    assert {row["stage"] for row in rows if "ended" not in row} == set(STAGES)
    judged = {"parity", "memory", "train", "sizing", "warm-start"}
    assert {row["stage"] for row in rows if row.get("passed")} == judged
    assert [row["sequences"] for row in rows if "tokens_a_second" in row] == [1, 64, 256]


@pytest.mark.full
def test_a_crash_costs_only_its_own_stage(tmp_path):
    (tmp_path / "peft.py").write_text("import os; os._exit(139)")
    stages = "--stage", "parity", "--stage", "card"
    done, rows = benchmark(tmp_path, "--dry-run", *stages, PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert [row["ended"] for row in rows if "ended" in row] == ["failed with status 139", "passed"]


def test_without_a_card_it_says_what_to_do(tmp_path):
    done, rows = benchmark(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, len(rows)) == (1, 1)
    assert "add --dry-run" in done.stderr
