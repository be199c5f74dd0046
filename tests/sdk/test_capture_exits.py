"""A call whose id was handed out is saved, however its process stops in good order."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest

from rftkit import capture_for_model_call, lambda_handler, rft_handler
from rftkit.sdk.capture import exits
from tests.sdk.test_capture import python
from tests.support import ROOT
from tests.support.capturing import captured, chat, flush, note, saved
from tests.support.fake_job_runtime import tool_call, wait_until

__all__ = ["captured"]

APPS = "tests.support.captured_servers"


class SlowBucket(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_PUT(self):
        record = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.is_open.wait(60)
        time.sleep(self.server.seconds)
        self.server.records[record["id"]] = record
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


class S3(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):
        """A process that ends resets its connections."""


@pytest.fixture
def s3(captured, monkeypatch):
    """A stand-in that takes 50 ms for each write, and none while `is_open` is cleared."""
    with S3(("127.0.0.1", 0), SlowBucket) as server:
        server.records = {}
        server.seconds = 0.05
        server.is_open = threading.Event()
        server.is_open.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("RFT_CAPTURE", "s3://talks/captured")
        yield server
        server.is_open.set()
        server.shutdown()


SERVERS = {
    "uvicorn": f"-m uvicorn {APPS}:asgi --fd FD",
    "uvicorn's workers": f"-m uvicorn {APPS}:asgi --fd FD --workers 2",
    "gunicorn": f"-m gunicorn {APPS}:wsgi --bind fd://FD --workers 2",
    "gunicorn's threads": f"-m gunicorn {APPS}:wsgi --bind fd://FD --threads 4 --preload",
    "gunicorn's uvicorn": f"-m gunicorn {APPS}:asgi -b fd://FD -k uvicorn.workers.UvicornWorker",
}


@contextmanager
def serving(name, home):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = SERVERS[name].replace("FD", str(listener.fileno())).split()
        # gunicorn keeps a socket of its own there.
        environment = {**os.environ, "HOME": str(home), "XDG_RUNTIME_DIR": str(home)}
        options = {"cwd": ROOT, "env": environment, "pass_fds": [listener.fileno()]}
        server = subprocess.Popen([sys.executable, *words], start_new_session=True, **options)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, timeout=60, headers={"Connection": "close"}) as client:
                yield server, client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@pytest.mark.parametrize("name", SERVERS)
def test_200_calls_and_then_sigterm_leave_200_transcripts(name, s3, tmp_path):
    s3.is_open.clear()  # However slow this machine is, the whole burst is still waiting.
    with serving(name, tmp_path) as (server, client), ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: client.get("/").text, range(200)))
        server.terminate()
        time.sleep(0.5)
        s3.is_open.set()
        status = server.wait(60)

    assert len(ids) == 200 and s3.records.keys() == ids
    assert status == (-signal.SIGTERM if name == "uvicorn" else 0)
    for id_, record in s3.records.items():
        (tmp_path / f"{id_}.json").write_text(json.dumps(record))
    assert {each.id for each in saved(tmp_path)} == ids


SCRIPTS = {
    "an exit": "work()",
    "a thread that outlives the script": """
threading.Timer(0.2, work).start()""",
    "a pool": """
chat({"prompt": "the parent's"})
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(chat, [{"prompt": "Hi"}] * 20), sep="\\n")""",
    "a pool of executors": """
from concurrent.futures import ProcessPoolExecutor
with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
    print(*pool.map(chat, [{"prompt": "Hi"}] * 20), sep="\\n")""",
    "a fork that ends in os._exit": """
if not os.fork():
    work()
    os._exit(0)
os.wait()""",
    "SIGTERM, with calls in a thread": """
thread = threading.Thread(target=work)
thread.start()
thread.join()
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)""",
    "a forked server with calls in a thread, which is terminated": """
def serve():
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    os.kill(os.getpid(), 15)
multiprocessing.get_context("fork").Process(target=serve).start()""",
    "a handler that raises its signal again": """
def stop(number, frame):
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
signal.signal(signal.SIGTERM, stop)
work()
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(60)""",
}
PRELUDE = """
import multiprocessing, os, signal, threading, time
def work():
    print(*[chat({"prompt": "Hi"}) for _ in range(20)], sep="\\n", flush=True)
"""


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_loses_no_call(name, s3):
    script = python(PRELUDE + SCRIPTS[name], stdout=subprocess.PIPE)
    ids = set(script.communicate(timeout=50)[0].split())

    assert len(ids) == 20 and ids <= s3.records.keys()
    assert script.returncode == (-signal.SIGTERM if "SIGTERM" in SCRIPTS[name] else 0)


def test_a_first_write_imports_nothing_that_a_fork_could_leave_half_imported(s3):
    code = """
import sys
from rftkit.sdk.capture.writer import current_writer
storage = current_writer().storage
before = set(sys.modules)
storage.put("s3://talks/captured/a", b'{"id": "a"}')
print(set(sys.modules) - before)"""
    assert python(code, stdout=subprocess.PIPE).communicate(timeout=50)[0].strip() == "set()"


def test_without_capture_no_exit_is_touched(monkeypatch):
    monkeypatch.delenv("RFT_CAPTURE", raising=False)
    code = """
import inspect, os, signal
chat({"prompt": "Hi"})
assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and inspect.isbuiltin(os._exit)
"""
    assert python(code).wait() == 0


def lambdas_context(seconds):
    return SimpleNamespace(aws_request_id="1", get_remaining_time_in_millis=lambda: seconds * 1000)


def test_on_lambda_a_call_is_saved_before_it_is_answered(s3):
    @rft_handler
    async def handler(payload):
        return chat(payload)

    for entry in (chat, lambda_handler(handler)):
        assert entry({"prompt": "Hi"}, lambdas_context(60)) in s3.records


def test_a_stuck_bucket_does_not_make_lambda_time_out(s3):
    s3.is_open.clear()
    began = time.monotonic()

    assert chat({"prompt": "Hi"}, lambdas_context(0.6))
    assert chat({"prompt": "Hi"}, lambdas_context(60))

    assert time.monotonic() - began < exits.STUCK_SECONDS / 2
    s3.is_open.set()
    flush()
    assert len(s3.records) == 2


def test_a_browser_that_hangs_up_after_the_reply_leaves_a_transcript(captured, tmp_path):
    with serving("uvicorn", tmp_path) as (_, client):
        with client.stream("GET", "/stream") as response:
            id_ = next(response.iter_lines())
        wait_until(lambda: list(captured.rglob("*.json")))

    assert [each.id for each in saved(captured)] == [id_]


@pytest.mark.parametrize("error", [asyncio.CancelledError, BrokenPipeError])
@pytest.mark.parametrize("has_answered", [False, True])
async def test_a_handler_that_is_stopped_has_failed_only_if_it_had_no_answer(
    error, has_answered, captured
):
    @rft_handler
    async def handler(payload):
        choice = {"message": tool_call("add"), "finish_reason": "tool_calls"}
        capture_for_model_call().add("chat", {"messages": []}, lambda: {"choices": [choice]})
        if has_answered:
            note("Hi")
        raise error

    with pytest.raises(error):
        await handler({})

    flush()
    (file,) = captured.rglob("*.json")
    assert json.loads(file.read_text())["failed"] != has_answered
