import pytest

from tests.support.gating import trained_run


@pytest.fixture
async def folder(tmp_path):
    await trained_run(tmp_path)
    return tmp_path
