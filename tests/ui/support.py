"""`rftkit ui` in a process of its own, with a browser and a plain client for it."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlencode

import urllib3
from playwright.sync_api import sync_playwright

COMMAND = [sys.executable, "-m", "rftkit", "ui"]
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def environment(token=None):
    others = {name: value for name, value in os.environ.items() if name != "RFT_ADMIN_TOKEN"}
    return others | ({"RFT_ADMIN_TOKEN": token} if token else {})


@contextmanager
def dashboard(*arguments, token=None):
    """Yields its address."""
    command = [*COMMAND, *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment(token)) as ui:
        try:
            line = ui.stderr.readline()
            assert line.startswith("Dashboard: http://127.0.0.1:"), line + ui.stderr.read()
            yield line.split()[1]
        finally:
            ui.terminate()
        assert (ui.stderr.read(), ui.wait()) == ("", 0)


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "This needs Chromium on the PATH. On Debian, run: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


def get(url, **headers):
    return urllib3.request("GET", url, headers=headers, retries=False, timeout=60)


def ask(url, page, **query):
    reply = get(f"{url}/api/{page}?{urlencode(query)}")
    assert reply.status == 200, reply.data
    return json.loads(reply.data)
