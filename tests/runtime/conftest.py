import pytest

from tests.runtime.harness import running


@pytest.fixture
async def h(tmp_path):
    async with running(tmp_path / "run") as harness:
        yield harness
