"""Capture never fails a request, and leaves every file whole, private or absent."""

import asyncio
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rftkit import capture_id, carry_rollout, record_feedback, rft_handler
from rftkit.errors import RunError, UsageError
from rftkit.sdk.capture import record, writer
from tests.support import ROOT
from tests.support.capturing import captured, chat, flush, note, saved
from tests.support.fake_job_runtime import wait_until

__all__ = ["captured"]

HI = {"prompt": "Hi"}


def python(code, **options):
    header = "from tests.support.capturing import *\n"
    return subprocess.Popen([sys.executable, "-c", header + code], cwd=ROOT, text=True, **options)


def prompts(transcripts):
    return sorted(each.messages[0]["content"] for each in transcripts)


def test_it_is_off_by_default(monkeypatch):
    monkeypatch.delenv("RFT_CAPTURE", raising=False)
    assert chat(HI) is None and writer.current_writer() is None


def test_a_rollout_is_not_captured(captured, service):
    outer = rft_handler(lambda payload: {"ids": [capture_id(), chat(HI)]})
    assert outer(service.payload()) == {"ids": [None, None]}
    flush()
    assert not captured.exists()


@pytest.mark.parametrize("background", [False, True])
async def test_every_shape_of_handler_is_captured_to_its_end(captured, background):
    decorate = rft_handler(background=background)

    @decorate
    def generator(payload):
        yield capture_id()
        note("generator")

    @decorate
    async def async_generator(payload):
        yield capture_id()
        note("async generator")

    @decorate
    async def coroutine(payload):
        await asyncio.to_thread(note, "coroutine")
        return capture_id()

    @decorate
    def with_a_pool(payload):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(carry_rollout(chat), {"prompt": "nested, in a pool"}).result()

    ids = [*generator({}), *[each async for each in async_generator({})]]
    ids += [await coroutine({}), with_a_pool({})]
    by_id = {each.id: each.messages[0]["content"] for each in saved(captured)}
    assert [by_id.pop(id_) for id_ in ids] == [
        *("generator", "async generator", "coroutine", "nested, in a pool")
    ]
    assert not by_id and capture_id() is None


async def test_concurrent_calls_keep_their_own_ids(captured):
    @rft_handler
    async def handler(payload):
        await asyncio.sleep(0)
        note(capture_id())

    await asyncio.gather(*(handler({}) for _ in range(200)))
    assert [each.id for each in saved(captured)] == prompts(saved(captured))
    assert len(saved(captured)) == 200


def test_a_handlers_error_is_its_own_and_gives_no_transcript(captured):
    @rft_handler
    def handler(payload):
        note("broken")
        raise KeyError("ours")

    with pytest.raises(KeyError, match="ours"):
        handler({})
    chat(HI)
    assert prompts(saved(captured)) == ["Hi"]
    assert len(list(captured.rglob("*.json"))) == 2


def test_files_and_folders_are_private(tmp_path, monkeypatch):
    monkeypatch.setenv("RFT_CAPTURE", str(tmp_path / "a" / "b"))
    record_feedback(chat(HI), 1)
    flush()
    modes = [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))]
    assert modes == [0o700, 0o700, 0o700, 0o600, 0o600]


@pytest.mark.parametrize(
    ("rate", "least", "most"), [("0", 0, 0), ("0.25", 50, 150), ("1", 400, 400)]
)
def test_the_sampling_rate(captured, monkeypatch, rate, least, most):
    monkeypatch.setenv("RFT_CAPTURE_RATE", rate)
    ids = set(filter(None, (chat(HI) for _ in range(400))))
    flush()
    assert least <= len(ids) <= most
    assert {path.stem for path in captured.rglob("*.json")} == ids


@pytest.mark.parametrize("rate", ["10%", "2", "nan"])
def test_a_bad_rate_captures_nothing_and_says_why(captured, monkeypatch, caplog, rate):
    monkeypatch.setenv("RFT_CAPTURE_RATE", rate)
    assert chat(HI) is None
    assert "RFT_CAPTURE_RATE" in caplog.text and "from 0 to 1" in caplog.text


def hide(text):
    if "explode" in text:
        raise ValueError(text)
    return re.sub(r"\S+@\S+|\d{4,}", "HIDDEN", text)


def test_the_hook_sees_every_text_and_number_of_the_users(captured, monkeypatch):
    monkeypatch.setenv("RFT_CAPTURE_REDACT", "tests.sdk.test_capture:hide")
    arguments = json.dumps({"id": "to\nann@example.org", "card": 41111111, "count": 2})
    function = {"name": "pay", "arguments": arguments}
    messages = [
        {"role": "system", "content": "Ask ann@example.org"},
        {"role": "user", "content": [{"type": "text", "text": "Card 41111111"}]},
        {"role": "assistant", "tool_calls": [{"id": "c12345", "function": function}]},
        {"role": "tool", "tool_call_id": "c12345", "content": "41111111 paid"},
    ]
    chat({"prompt": "", "messages": messages, "reply": "Told ann@example.org"})

    (transcript,) = saved(captured)
    (file,) = captured.rglob("*.json")
    assert "ann@" not in file.read_text() and "41111111" not in file.read_text()
    (call,) = transcript.messages[2]["tool_calls"]
    hidden = {"id": "to\nHIDDEN", "card": "HIDDEN", "count": 2}
    assert (call["id"], json.loads(call["function"]["arguments"])) == ("c12345", hidden)


@pytest.mark.parametrize("hook", ["tests.sdk.test_capture:hide", "no_such:hook", "builtins:len"])
def test_a_hook_that_fails_saves_nothing(captured, monkeypatch, caplog, hook):
    monkeypatch.setenv("RFT_CAPTURE_REDACT", hook)
    assert chat({"prompt": "explode ann@example.org"})
    flush()
    assert not captured.exists()
    assert f"RFT_CAPTURE_REDACT={hook} failed" in caplog.text and "ann@" not in caplog.text


@pytest.mark.parametrize("place", ["file/captured", "gs://bucket"])
def test_a_thousand_calls_succeed_where_nothing_can_be_written(
    place, captured, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()  # Unlike a mode, this stops root too.
    monkeypatch.setenv("RFT_CAPTURE", place)
    assert all(chat(HI) for _ in range(1000))
    flush()
    assert writer.current_writer().dropped == 1000
    assert len(caplog.messages) == 1 and place in caplog.text
    with pytest.raises((RunError, UsageError), match=place):
        record_feedback(chat(HI), 1)
    flush()


def test_a_thousand_calls_succeed_when_the_disk_is_full(captured):
    def fill_the_disk():  # Each write then fails after 20 bytes, as the last on a full disk does.
        resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))

    code = "print(sum(bool(chat({'prompt': 'Hi'})) for _ in range(1000)))"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    output, errors = python(code, preexec_fn=fill_the_disk, env=environment, **pipes).communicate()
    assert output == "1000\n"
    assert "cannot be written" in errors and "1000 calls not captured" in errors
    assert not [path for path in captured.rglob("*") if path.is_file()]


def test_a_stuck_disk_fills_the_queue_and_no_more(captured, monkeypatch, caplog):
    monkeypatch.setattr(writer, "MAX_WAITING", 10)
    storage, unstuck = writer.current_writer().storage, threading.Event()
    put = storage.put
    monkeypatch.setattr(storage, "put", lambda *arguments: unstuck.wait(60) and put(*arguments))
    assert all(chat(HI) for _ in range(50))
    unstuck.set()
    assert (len(saved(captured)), writer.current_writer().dropped) == (10, 40)
    assert "calls come faster" in caplog.text


def test_a_call_that_is_too_large_or_unreadable_is_dropped(captured, monkeypatch, caplog):
    monkeypatch.setattr(record, "MAX_BYTES", 1 << 20)
    circle = []
    circle.append(circle)
    assert chat({"prompt": "x" * (1 << 20)}) and chat({"prompt": circle})
    flush()
    assert writer.current_writer().dropped == 2 and "more than 1 MiB" in caplog.text


def test_eight_processes_that_are_killed_leave_whole_files(captured):
    code = "while True: chat({'prompt': 'x' * 100_000}); flush()"
    processes = [python(code) for _ in range(8)]
    try:
        wait_until(lambda: len(list(captured.rglob("*.json"))) > 200)
    finally:
        for process in processes:
            process.send_signal(signal.SIGKILL)
    assert [process.wait() for process in processes] == [-9] * 8
    assert prompts(saved(captured)) == ["x" * 100_000] * len(list(captured.rglob("*.json")))


def test_the_queue_is_written_at_exit_and_in_forked_children(captured):
    code = """
import multiprocessing
def work(name): [chat({"prompt": name}) for _ in range(50)]
work("parent")
child = multiprocessing.get_context("fork").Process(target=work, args=["child"])
child.start(); child.join(); work("parent")
"""
    assert python(code).wait() == 0
    assert prompts(saved(captured)) == ["child"] * 50 + ["parent"] * 100


def test_feedback_is_stored_when_it_returns_and_the_latest_counts(captured):
    id_ = chat(HI)
    record_feedback(id_, 0)
    code = f"import os, rftkit; rftkit.record_feedback({id_!r}, True); os.kill(os.getpid(), 9)"
    assert python(code).wait() == -9
    assert [each.reward for each in saved(captured)] == [1]


def test_feedback_may_come_before_its_call_is_saved(captured):
    rft_handler(lambda _: (record_feedback(capture_id(), 0.5), note("Hi")))({})
    assert [each.reward for each in saved(captured)] == [0.5]


def test_bad_feedback_is_refused(captured, monkeypatch):
    id_ = chat(HI)
    record_feedback(None, 1)
    with pytest.raises(UsageError, match="capture_id"):
        record_feedback("../../etc/passwd", 1)
    with pytest.raises(UsageError, match="finite"):
        record_feedback(id_, float("nan"))
    assert [each.reward for each in saved(captured)] == [None]
    monkeypatch.delenv("RFT_CAPTURE")
    with pytest.raises(UsageError, match="needs RFT_CAPTURE"):
        record_feedback(id_, 1)
