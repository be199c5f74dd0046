import asyncio
import gc
import threading
import tracemalloc

import psutil
import pytest

from rftkit.records import Cause, Failure, Status
from rftkit.runtime import LiveRollout, Standalone
from rftkit.runtime.rollouts import registry as rollouts
from tests.support.fake_vllm import Reply, decode
from tests.support.runtime import HELLO, running, until


async def test_a_thousand_rollouts_wait_on_the_model_at_once_and_none_is_mixed_up(h):
    everyone_is_in = asyncio.Event()

    async def echo(request):
        if len(h.vllm.requests) == 1000:
            everyone_is_in.set()
        await everyone_is_in.wait()
        return request["messages"][0]["content"]

    async def roll_out():
        live = await h.open()
        answer = await h.chat(live, [{"role": "user", "content": live.id}])
        assert answer.message["content"] == live.id
        return await h.runtime.settle(live, [1.0])

    h.vllm.respond = echo
    for rollout in await asyncio.gather(*(roll_out() for _ in range(1000))):
        [turn] = h.turns(rollout)
        assert decode(turn.token_ids) == rollout.id


@pytest.mark.parametrize("batch", [40, pytest.param(400, marks=pytest.mark.full)])
async def test_memory_threads_and_files_level_off_while_rollouts_time_out(h, batch):
    def respond(request):
        return Reply("Hi", gate=threading.Event() if request.get("stop") else None)

    async def roll_out(number):
        live, stuck = await h.open(), number % 10 == 0
        transcript = [{"role": "user", "content": f"{live.id} " * 1200}]
        call = asyncio.create_task(h.chat(live, transcript, stop=["stuck"] * stuck))
        if stuck:
            await until(lambda: live.called)
            await h.runtime.settle(live, failure=Failure(Cause.TIMEOUT, "Too slow."))
        assert (await call).status == (400 if stuck else 200)
        if not stuck:
            await h.runtime.settle(live, [1.0])

    async def used_after(batches):
        for first in range(0, batches * batch, 10):
            await asyncio.gather(*map(roll_out, range(first, first + 10)))
            h.vllm.requests.clear(), h.vllm.headers.clear(), h.vllm.replies.clear()
        gc.collect()
        process = psutil.Process()
        return tracemalloc.get_traced_memory()[0], threading.active_count(), process.num_fds()

    h.vllm.respond = respond
    await used_after(1)
    tracemalloc.start()
    try:
        before, after = await used_after(1), await used_after(3)
    finally:
        tracemalloc.stop()
    memory, threads, files = (late - early for early, late in zip(before, after, strict=True))
    # The fake server's open connections each hold their last request, of which there may be more.
    assert memory < 2_000_000 and threads <= 0 and files <= 20
    held = [each for each in gc.get_objects() if type(each) is LiveRollout]
    assert not {live.id for live in held} & {rollout.id for rollout in h.store.rollouts()}


async def test_a_standalone_rollout_carries_on_after_it_has_left_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "_KEPT_IN_MEMORY", 2)
    async with running(tmp_path, standalone=Standalone(open=True)) as h:

        async def chat(name):
            return await h.send(f"/rollout/{name}/v1/chat/completions", {"messages": HELLO})

        gate = threading.Event()
        h.vllm.script(Reply("Slow", gate=gate))
        busy = asyncio.create_task(chat("busy"))
        await until(lambda: h.vllm.requests)
        for name in [*"abcabc", "busy"]:
            await chat(name)
        gate.set()
        assert (await busy).status == 200
        assert "rftkit_live_rollouts 2.0" in (await h.get("/metrics")).text
        await h.send("/update-reward", {"TrajectoryId": "a", "Rewards": [1]})
        assert (await chat("a")).status == 400
        assert h.store.rollout("a").status is Status.REWARD_RECEIVED
        assert [len(h.turns(rollout)) for rollout in h.store.rollouts()] == [2] * 4
