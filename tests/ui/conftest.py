import asyncio
from types import SimpleNamespace

import pytest

from tests.tiny_models import save_model
from tests.ui import runs
from tests.ui.support import dashboard


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """A folder with the runs `tiny` and `scripted`, and the batches that the second trained on."""
    folder = tmp_path_factory.mktemp("runs")
    batches = asyncio.run(runs.scripted(folder / "scripted"))
    asyncio.run(runs.tiny(folder / "tiny", save_model(tmp_path_factory.mktemp("model"))))
    return SimpleNamespace(folder=folder, batches=batches)


@pytest.fixture(scope="package")
def url(made):
    with dashboard(made.folder) as address:
        yield address
