"""The contract, for each backend that needs no other software."""

import art
import pytest

from rftkit.backends import BackendSettings, Checkpoints, create_backend
from rftkit.backends.embedded import driver as embedded
from rftkit.backends.embedded.backend import EmbeddedBackend
from tests.backends.contract import Contract, a_batch
from tests.support.backends import scripted_engine

CPU = BackendSettings(device="cpu", threads=1)


@pytest.fixture
def say(monkeypatch):
    return scripted_engine(monkeypatch)


class TestEmbedded(Contract):
    kind = "embedded"

    @pytest.fixture
    def create(self, llama):
        return lambda run_dir, learner: embedded.create(llama, CPU, learner, run_dir)


class CustomBackend:
    """Has what ART's protocol asks for and no more, and keeps its checkpoints out of our sight."""

    def __init__(self, folder, learner):
        inner = EmbeddedBackend(folder, CPU, learner)
        for name in dir(art.Backend):
            if not name.startswith("__") and hasattr(inner, name):
                setattr(self, name, getattr(inner, name))


class TestCustomBackend(Contract):
    @pytest.fixture
    def create(self, llama):
        def create(run_dir, learner):
            own = CustomBackend(run_dir.with_suffix(".own"), learner)
            return create_backend(llama, BackendSettings(), learner, run_dir, own)

        return create

    @pytest.mark.parametrize(("kl_penalty", "kept"), [(0, [1]), (0.1, [0, 1])])
    async def test_step_0_is_kept_as_a_kl_reference(self, start, tmp_path, kl_penalty, kept):
        async with start(kl_penalty=kl_penalty) as server:
            await server.train(await a_batch(server))
            await server.driver.prune({1})
        assert Checkpoints(tmp_path / "run.own").steps() == kept
