"""Collecting ahead of training."""

import asyncio
import random

import pytest

from rftkit import current_rollout
from rftkit.backends import Capabilities
from rftkit.errors import UsageError
from tests.support.runtime import until
from tests.support.training import ScriptedBackend, prompts_of, run_with, trajectories, varied

PROMPTS = [str(number) for number in range(12)]


def lags(backend):
    """By how many updates each trained turn was behind the weights that it went to improve."""
    return [
        update - turn.policy_step
        for update, batch in enumerate(backend.batches)
        for group in batch
        for member in group
        for turn in member.turns
    ]


@pytest.mark.parametrize("staleness", [0, 1, 3])
@pytest.mark.parametrize("concurrency", [3, 256])
async def test_every_task_is_trained_once_and_within_the_staleness(
    tmp_path, vllm, staleness, concurrency
):
    backend, chance = ScriptedBackend(vllm, train_seconds=0.02), random.Random(0)
    agent = varied(lambda prompt: asyncio.sleep(chance.choice([0] * 9 + [0.2])))
    train = {"epochs": 1, "groups_per_step": 2, "group_size": 2, "max_staleness": staleness}
    await run_with(
        tmp_path, backend, agent, *PROMPTS, train=train, agent={"concurrency": concurrency}
    )

    assert sorted(p for batch in backend.batches for p in prompts_of(batch)) == sorted(PROMPTS)
    assert min(lags(backend)) == 0
    assert min(staleness, 1) <= max(lags(backend)) <= staleness
    for trajectory in trajectories(tmp_path):
        assert trajectory.rollout.consumed
        assert {turn.policy_step for turn in trajectory.turns} == {trajectory.rollout.policy_step}


async def test_a_slow_group_carries_over_on_leased_weights_until_it_is_due(tmp_path, backend, vllm):
    slow = {}

    async def hold_one(prompt):
        if slow.setdefault("id", current_rollout().id) == current_rollout().id:
            slow["prompt"] = prompt
            await until(lambda: len(backend.kept) == 3)
            await asyncio.sleep(0.5)  # long enough for a step that did not wait to show itself
            slow["updates"], slow["kept"] = len(backend.batches), backend.kept[-1]

    train = {"steps": 5, "groups_per_step": 1, "group_size": 2, "max_staleness": 2}
    summary = await run_with(tmp_path, backend, varied(hold_one), *PROMPTS, train=train)

    assert slow["updates"] == 2
    assert prompts_of(backend.batches[2]) == [slow["prompt"]]
    assert slow["kept"] >= {0, 2}
    assert 0 not in backend.kept[3]
    assert backend.kept[-1] == {5}
    asked = {r["model"] for r in vllm.requests if r["messages"][0]["content"] == slow["prompt"]}
    assert asked == {"policy@0"}
    assert [list(step.groups.values()) for step in summary.steps] == [["trained"]] * 5
    assert len(trajectories(tmp_path)) == 10


async def test_rollouts_go_on_during_an_update(tmp_path, vllm):
    class Patient(ScriptedBackend):
        async def train(self, groups, learning_rate):
            training.append(True)
            await until(lambda: len(vllm.replies) == 8)
            return await super().train(groups, learning_rate)

    training, first = [], []

    async def wait_for_the_update(prompt):
        first.append(prompt)
        await until(lambda: prompt == first[0] or training)

    train = {"steps": 2, "groups_per_step": 1, "group_size": 2, "max_staleness": 1}
    backend = Patient(vllm)
    await run_with(tmp_path, backend, varied(wait_for_the_update), "a", "b", train=train)
    assert lags(backend) == [0] * 4 + [1] * 4


async def test_a_backend_that_cannot_serve_while_it_trains_refuses_staleness(tmp_path, backend):
    backend.capabilities = Capabilities(serves_while_training=False)
    with pytest.raises(UsageError, match=r"train\.max_staleness is 1.*Set it to 0"):
        await run_with(tmp_path, backend, varied(), train={"max_staleness": 1})
    assert not (tmp_path / "run").exists()
    assert (await run_with(tmp_path, backend, varied())).status == "completed"
