"""Capture, switched on for one test."""

import pytest

from rftkit import capture_for_model_call, capture_id, rft_handler
from rftkit.sdk.capture import writer


@pytest.fixture
def captured(tmp_path, monkeypatch):
    """The folder that RFT_CAPTURE names."""
    monkeypatch.setenv("RFT_CAPTURE", str(tmp_path / "captured"))
    yield tmp_path / "captured"
    writer._writers.clear()  # or they would report their drops when the tests end


def flush():
    assert writer.current_writer().flush(60) == 0


def saved(source, warn=pytest.fail):
    from rftkit.transcripts import read_transcripts

    flush()
    return list(read_transcripts(str(source), warn))


def note(prompt, reply="Hi.", model="prod", **fields):
    """Notes a model call as an adapter would."""
    if capture := capture_for_model_call():
        request = {"model": model, "messages": [{"role": "user", "content": prompt}], **fields}
        capture.add("chat", request, lambda: {"choices": [{"message": {"content": reply}}]})


@rft_handler
def chat(payload):
    note(**payload)
    return capture_id()
