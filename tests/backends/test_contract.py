"""The contract, for each backend that needs no other software."""

import pytest

from rftkit.backends import BackendSettings, builtin
from tests.backends.contract import Contract

CPU = BackendSettings(device="cpu", threads=1)


class TestEmbedded(Contract):
    kind = "embedded"

    @pytest.fixture
    def create(self, llama):
        return lambda run_dir, learner: builtin.create(llama, CPU, learner, run_dir)
