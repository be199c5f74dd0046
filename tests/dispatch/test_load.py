"""Nothing piles up, however many rollouts run and however they end."""

import asyncio
import gc
import threading
import tracemalloc
from urllib.parse import urlsplit

import psutil
import pytest

from rftkit.dispatch import Replied
from tests.support.dispatch import AGENTS, cancel, rigged
from tests.support.hosts import HOSTS
from tests.support.runtime import until

TRANSCRIPT = "x" * 20_000


async def wave(rig, size):
    """`size` rollouts, of which a tenth never finish and are given up once the rest have."""
    started = len(rig.traces("started"))
    stuck = [asyncio.create_task(rig.run(hang=True, notes=TRANSCRIPT)) for _ in range(size // 10)]
    row = {"notes": TRANSCRIPT, "result": {"reward": 1, "transcript": TRANSCRIPT}}
    everyone = await asyncio.gather(*(rig.run(**row) for _ in range(size - len(stuck))))
    assert [ended.outcome for ended in everyone] == [Replied([1.0])] * len(everyone)
    await until(lambda: len(rig.traces("started")) == started + size)
    await asyncio.gather(*map(cancel, stuck))
    for kept in (rig.harness.vllm.requests, rig.harness.vllm.headers, rig.harness.vllm.replies):
        kept.clear()


async def in_use(rig):
    await asyncio.sleep(10)  # aiohttp looks for connections that were idle for 4 s only every 4 s.
    gc.collect()
    me = psutil.Process()
    # The SDK keeps a pool of connections to the runtime, which fills at a pace of its own.
    port = urlsplit(rig.harness.runtime.url).port
    pooled = sum(port in (*c.laddr, *c.raddr) for c in me.net_connections())
    assert pooled < 512
    return tracemalloc.get_traced_memory()[0], threading.active_count(), me.num_fds() - pooled


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("host", ["in-process", "processes", "http", "agentcore", "ray"])
async def test_memory_threads_and_files_level_off_over_2000_rollouts(tmp_path, host):
    with HOSTS[host]("scripted.py:handler", AGENTS) as table:
        async with rigged(tmp_path, **table) as rig:
            tracemalloc.start()
            try:
                for _ in range(3):
                    await wave(rig, 200)
                memory, threads, files = await in_use(rig)
                for _ in range(7):
                    await wave(rig, 200)
                later = await in_use(rig)
            finally:
                tracemalloc.stop()

    # Keeping only the rows of the rollouts that timed out would add 2.8 MB.
    assert later[0] - memory < 2 * 2**20
    assert later[1] <= threads + 8
    assert later[2] <= files + 16


@pytest.mark.full
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("host", ["http", "agentcore"])
async def test_a_thousand_remote_rollouts_are_in_flight_at_once(tmp_path, host):
    with HOSTS[host]("scripted.py:handler", AGENTS) as table:
        pace = {"sessions_per_second": 200} if host == "agentcore" else {}
        async with rigged(tmp_path, **table, **pace) as rig:
            before = psutil.Process().memory_info().rss
            everyone = asyncio.gather(*(rig.run(block=True) for _ in range(1000)))
            await until(lambda: len(rig.traces("started")) == 1000)
            grown = psutil.Process().memory_info().rss - before
            rig.release()

            assert all(ended.rollout.rewards == [1.0] for ended in await everyone)
    assert grown < 200 * 2**20
