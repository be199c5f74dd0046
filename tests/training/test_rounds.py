"""`train.adaptive_groups`."""

import asyncio
from collections import Counter

import pytest

from rftkit import rft_handler
from rftkit.store import Store
from tests.support.training import ScriptedBackend, ask, prompts_of, run_with

# Each task's rewards, in the order of its rollouts.
REWARDS = {
    "solved": [1] * 8,
    "mixed": [0, 1] * 4,
    "hard": [0, 0, 0, 1, 0, 0, 0, 0],
    "rare": [0, 0, 0, 0, 0, 0, 1, 0],
    "half right": [0.5] * 8,
    "hopeless": [0] * 8,
}
ADAPTIVE = {"adaptive_groups": True, "group_size": 8}
SIZES = {"solved": 2, "mixed": 2, "hard": 4, "rare": 8, "half right": 8, "hopeless": 8}


def scripted(tries, before=None):
    @rft_handler
    async def agent(payload):
        prompt = payload["prompt"]
        if before:
            await before(prompt)
        reward = REWARDS[prompt][tries[prompt]]
        tries[prompt] += 1
        await ask(prompt)
        return {"reward": reward}

    return agent


def sizes_of(batch):
    return dict(zip(prompts_of(batch), map(len, batch), strict=True))


async def test_only_a_group_that_fails_flat_goes_on(tmp_path, backend):
    tries = Counter()
    summary = await run_with(tmp_path, backend, scripted(tries), *REWARDS, train=ADAPTIVE)

    assert tries == SIZES
    assert sizes_of(backend.batches[0]) == {"mixed": 2, "hard": 4, "rare": 8}
    # Every task counts alike in the reported reward, however many rollouts it took.
    assert summary.steps[0].reward_mean == pytest.approx((1 + 0.5 + 0.5) / 6)


async def test_without_the_setting_every_group_is_whole(tmp_path, backend):
    tries = Counter()
    summary = await run_with(tmp_path, backend, scripted(tries), *REWARDS, train={"group_size": 8})

    assert tries == dict.fromkeys(REWARDS, 8)
    assert summary.steps[0].reward_mean == pytest.approx((8 + 4 + 1 + 1 + 4) / 48)


async def test_a_run_that_is_stopped_between_rounds_repeats_no_rollout(tmp_path, vllm):
    tries = Counter()

    async def hold_the_last_round(prompt):
        if tries[prompt] == 4:
            await asyncio.Event().wait()

    def finished():
        with Store.read(tmp_path / "run") as store:
            return sum(bool(each.rewards) for each in store.rollouts())

    agent = scripted(tries, hold_the_last_round)
    first = asyncio.create_task(
        run_with(tmp_path, ScriptedBackend(vllm), agent, *REWARDS, train=ADAPTIVE)
    )
    async with asyncio.timeout(60):
        while tries.total() < 20 or finished() < 20:
            await asyncio.sleep(0.05)
    first.cancel()
    await asyncio.gather(first, return_exceptions=True)

    backend = ScriptedBackend(vllm)
    summary = await run_with(tmp_path, backend, scripted(tries), *REWARDS, train=ADAPTIVE)

    assert tries == SIZES
    assert sizes_of(backend.batches[0]) == {"mixed": 2, "hard": 4, "rare": 8}
    assert summary.steps[0].reward_mean == pytest.approx(2 / 6)
