"""Sharing the cores, and running out of memory."""

from types import SimpleNamespace

import pytest
import torch

from rftkit.backends.embedded import cores
from rftkit.backends.embedded.tree_model import TreeModel
from rftkit.errors import RunError
from rftkit.store.groups import Member
from tests.backends.support import served


@pytest.fixture(autouse=True)
def four_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


def test_cores_that_others_use_are_given_up_and_taken_back(monkeypatch):
    clock = SimpleNamespace(wall=0, own=0, busy=0)
    time = SimpleNamespace(monotonic=lambda: clock.wall, process_time=lambda: clock.own)
    psutil = SimpleNamespace(
        Process=object,
        cpu_count=lambda: 4,
        cpu_times=lambda percpu: [SimpleNamespace(user=clock.busy / 4, nice=0, system=0)] * 4,
    )
    monkeypatch.setattr(cores, "time", time)
    monkeypatch.setattr(cores, "psutil", psutil)
    share, chosen = cores.Cores(None), []
    for own, others in ((4, 0), (3, 1), (0.5, 3.5), (1, 0.2)):
        clock.wall, clock.own = clock.wall + 2, clock.own + 2 * own
        clock.busy += 2 * (own + others)
        share.adjust()
        chosen.append(torch.get_num_threads())
    assert chosen == [4, 3, 1, 4]


async def test_running_out_of_memory_says_what_to_lower(llama, tmp_path, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    async with served(llama, tmp_path) as server:
        group = [Member([await server.turn("Hi")], reward) for reward in (0, 1)]
        monkeypatch.setattr(TreeModel, "states", exhausted)
        with pytest.raises(RunError, match=r"update ran out of memory\. Lower backend\.memory_gb"):
            await server.train([group])
        request = {"model": "policy@0", "messages": [{"role": "user", "content": "Ho"}]}
        status, reply = await server.post(request)
    assert status == 500
    assert "Sampling ran out of memory. Lower backend.memory_gb" in reply["error"]["message"]
