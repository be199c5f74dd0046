"""`rftkit ui` in a process of its own, with a browser and a plain client for it."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlencode

import urllib3
from playwright.sync_api import expect, sync_playwright

from rftkit.ui.launch import listen
from rftkit.ui.server import Dashboard

COMMAND = [sys.executable, "-m", "rftkit", "ui"]
NOT_FOUND = "status of 404"
# What the browser reports once a dashboard has gone, by how far its request had got.
CLOSED = ["ERR_CONNECTION_REFUSED", "ERR_CONNECTION_RESET", "ERR_EMPTY_RESPONSE", "WebSocket"]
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
def served(folder, port=0):
    """Yields the address of a dashboard in this process, which is quicker to start."""
    done = threading.Event()

    async def serve():
        async with Dashboard([folder]).serving(listener):
            await asyncio.to_thread(done.wait)

    with listen("127.0.0.1", port) as listener, ThreadPoolExecutor(1) as server:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.submit(asyncio.run, serve())
        try:
            yield url
        finally:
            done.set()


def finish(work):
    """Runs a coroutine in another thread, since Playwright holds the loop of this one."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "This needs Chromium on the PATH. On Debian, run: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


def arrive(page, title):
    expect(page.locator("h1")).to_have_text(title)


def follow(page, name, title=None):
    page.get_by_role("link", name=name, exact=True).first.click()
    arrive(page, title or name)


def refresh(page):
    """Skips the wait until the page next asks the server."""
    page.clock.fast_forward(4000)


def status(page):
    return page.locator("#run .badge")


def fact(page, name):
    return page.locator("dl.facts > div").filter(has=page.get_by_text(name, exact=True))


def stage(page, name):
    return page.get_by_role("listitem", name=name, exact=True)


def figure(page, title):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


def get(url, **headers):
    return urllib3.request("GET", url, headers=headers, retries=False, timeout=60)


def ask(url, page, **query):
    reply = get(f"{url}/api/{page}?{urlencode(query)}")
    assert reply.status == 200, reply.data
    return json.loads(reply.data)
