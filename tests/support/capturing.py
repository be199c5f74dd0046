"""Capture, switched on for one test."""

import json

import pytest

from rftkit import capture_for_model_call, capture_id, rft_handler
from rftkit.sdk.capture import record, writer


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


def recorded(folder):
    """The model calls in a folder's files, as they were noted."""
    flush()
    records = [json.loads(path.read_text()) for path in folder.rglob("*.json")]
    records.sort(key=lambda each: each["started_at"])
    return [call for each in records for call in record.whole_calls(each)]


def note(prompt, reply="Hi.", model="prod", **fields):
    """Notes a model call as an adapter would."""
    if capture := capture_for_model_call():
        request = {"model": model, "messages": [{"role": "user", "content": prompt}], **fields}
        choice = {"message": {"content": reply}, "finish_reason": "stop"}
        capture.add("chat", request, lambda: {"choices": [choice]})


@rft_handler
def chat(payload):
    note(**payload)
    return capture_id()
