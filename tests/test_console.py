"""Users' text cannot drive the terminal."""

import json
import re
import subprocess
import sys
import time

import pytest

from rftkit import console
from rftkit.console import one_line
from rftkit.records import Blame, Cause, FailedRollout, Task
from rftkit.rollouts.failures import failure_alarm

HOSTILE = "\x1b]0;title\x07\x9b2J\x7f\nPass: forged"
LOGS = f"""
import logging
from rftkit import cli
from rftkit.cli.app import app
from rftkit.errors import RunError

@app.command()
def fail():
    logging.getLogger("rftkit").warning("It said %s", {HOSTILE!r})
    raise RunError("It said " + {HOSTILE!r})

cli.main()
"""


def run(folder, *words):
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", done.stdout + done.stderr)
    return done


def test_a_value_stays_on_its_line():
    assert one_line("é\nPass:\r\x1b[2K\u2028\x85\t") == r"é\nPass:\r\x1b[2K\u2028\x85\t"


def test_a_silent_phase_says_in_a_log_that_it_goes_on(monkeypatch, capsys):
    monkeypatch.setattr(console, "QUIET_SECONDS", 0.05)
    said = ""
    with console.Progress() as progress:
        progress.phase("teaching", 240)
        progress.rollout_done()
        deadline = time.monotonic() + 30
        while "with 1 of 240 done" not in said and time.monotonic() < deadline:
            time.sleep(0.05)
            said += capsys.readouterr().err
    assert "teaching: still going after 0 s, with 1 of 240 done" in said


def test_a_columns_name_and_its_cells(tmp_path):
    (tmp_path / "t.csv").write_text(f'Prompt,"Team{HOSTILE}"\n"{HOSTILE}",b\n')
    done = run(tmp_path, "-m", "rftkit", "tasks", "show", "t.csv")

    assert json.loads(done.stdout)["prompt"] == HOSTILE
    assert "title" in done.stderr
    assert all(line.startswith("warning: ") for line in done.stderr.splitlines())


@pytest.mark.parametrize("has_good_row", [True, False])
def test_a_skipped_row(tmp_path, has_good_row):
    good = [{"role": "user", "content": HOSTILE}, {"role": "assistant", "content": "Hi"}]
    bad = [{"role": HOSTILE, "content": "Hi"}, {"role": "user", "content": [{"type": HOSTILE}]}]
    rows = [bad, bad[1:], good] if has_good_row else [bad, bad[1:]]
    (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"messages": row}) for row in rows))
    done = run(tmp_path, "-m", "rftkit", "transcripts", "show", "t.jsonl")

    assert "skipped" in done.stderr
    assert all(line.startswith(("warning: ", "error: ")) for line in done.stderr.splitlines())


def test_a_reply_that_is_quoted_in_an_error_or_a_log(tmp_path):
    assert run(tmp_path, "-c", LOGS, "fail").stderr.count(r"It said \x1b]0;title\x07") == 2


def test_the_lines_of_an_agents_error_are_set_apart():
    failed = FailedRollout("id", Task("t", {}), Cause.AGENT_ERROR, HOSTILE, Blame.MISS)

    assert "\n    Pass: forged" in str(failure_alarm([failed]))
