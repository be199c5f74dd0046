from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.tiny_models import save_model
from tests.ui import runs
from tests.ui.support import CLOSED, chromium, dashboard, finish, served
from tests.ui.written import Written

expect.set_options(timeout=6_000)


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """A folder with the runs `tiny` and `scripted`, and the batches that the second trained on."""
    folder = tmp_path_factory.mktemp("runs")
    batches = finish(runs.scripted(folder / "scripted"))
    finish(runs.tiny(folder / "tiny", save_model(tmp_path_factory.mktemp("model"))))
    return SimpleNamespace(folder=folder, batches=batches)


@pytest.fixture(scope="package")
def url(made):
    with dashboard(made.folder) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    """Closed after each module, because no asynchronous test can run while Playwright is open."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def expected():
    """Parts of the errors that a test means to cause in the browser's console."""
    return []


@pytest.fixture
def page(browser, expected):
    """Fails the test if a script throws, the console has an error, or another host is asked."""
    context, faults = browser.new_context(), []
    context.on("weberror", lambda thrown: faults.append(f"{thrown.error}\n{thrown.error.stack}"))
    context.on("console", lambda said: said.type == "error" and faults.append(said.text))
    context.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
    context.clock.install()
    yield context.new_page()
    before = len(faults)
    context.close()
    # The test's dashboard has closed by now, and a page may have asked it once more.
    faults[before:] = [each for each in faults[before:] if not any(p in each for p in CLOSED)]
    assert [each for each in faults if not any(part in each for part in expected)] == []


@pytest.fixture
def run(tmp_path):
    """A live run for the test to write, whose pages are at `run.url`."""
    with Written(tmp_path / "run") as written, served(tmp_path) as address:
        written.url = f"{address}/#/run/run"
        yield written
