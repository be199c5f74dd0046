import pytest

from tests.fake_vllm import FakeVllm
from tests.training.support import ScriptedBackend


@pytest.fixture
def vllm():
    with FakeVllm() as server:
        yield server


@pytest.fixture
def backend(vllm):
    return ScriptedBackend(vllm)
