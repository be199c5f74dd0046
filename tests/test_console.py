"""Users' text cannot drive the terminal."""

import time

from rftkit import console
from rftkit.console import one_line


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
