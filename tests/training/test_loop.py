"""What becomes of rewards, failures and settings on their way to the backend."""

import itertools
import math
from collections import Counter
from contextlib import suppress

import openai
import pytest

from rftkit import rft_handler
from rftkit.errors import RunError
from rftkit.records import Cause
from rftkit.store import Store
from tests.support.fake_vllm import Error, Reply
from tests.support.training import ask, rewards_of, run_with, trajectories, warnings_of


def rewarding(*rewards, **options):
    """An agent whose rollouts get these rewards in turn."""
    upcoming = itertools.cycle(rewards)

    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"], **options)
        return {"reward": next(upcoming)}

    return agent


async def test_the_runs_sampling_and_policy_win_over_the_agents(tmp_path, backend, vllm):
    agent = rewarding(0, 1, temperature=0.6, top_p=0.8, seed=7)
    await run_with(tmp_path, backend, agent, train={"steps": 2}, sampling={"temperature": 0.9})

    assert [request["model"] for request in vllm.requests] == ["policy@0"] * 4 + ["policy@1"] * 4
    turns = [trajectory.turns[0] for trajectory in trajectories(tmp_path)]
    assert [turn.policy_step for turn in turns] == [0] * 4 + [1] * 4
    for request in vllm.requests + [turn.request for turn in turns]:
        assert (request["temperature"], request["top_p"], request.get("seed")) == (0.9, 1, None)


@pytest.mark.parametrize(
    ("field", "edit"),
    [
        ("token_ids", lambda body: body["choices"][0].update(token_ids=None)),
        ("logprobs", lambda body: body["choices"][0].update(logprobs=None)),
    ],
)
async def test_a_server_without_token_data_stops_the_run(tmp_path, backend, vllm, field, edit):
    vllm.respond = lambda request: Reply("Hello.", edit=edit)
    with pytest.raises(RunError, match=field):
        await run_with(tmp_path, backend, rewarding(0, 1), agent={"retries": 0})
    assert not backend.batches


@pytest.mark.parametrize(("retries", "rewards"), [(0, [1, 2, 3]), (1, [1, 2, 3, 4])])
async def test_a_connection_error_is_retried_or_left_out(tmp_path, backend, retries, rewards):
    calls = itertools.count()

    @rft_handler
    async def agent(payload):
        await ask("hi")
        if not (number := next(calls)):
            raise ConnectionError("the database is away")
        return {"reward": number}

    summary = await run_with(tmp_path, backend, agent, agent={"retries": retries})

    assert rewards_of(backend.batches[0]) == [rewards]
    assert summary.steps[0].failures == {"environment_error": 1}
    assert f"the database is away ({__file__}, line " in warnings_of(summary.steps[0])[0]
    consumed = [t.rollout.rewards[0] for t in trajectories(tmp_path) if t.rollout.consumed]
    assert sorted(consumed) == rewards


async def test_a_lasting_outage_stops_the_run_even_if_the_agent_hides_it(tmp_path, backend, vllm):
    vllm.respond = lambda request: Error(500, "the GPU fell off the bus")

    @rft_handler
    async def agent(payload):
        with suppress(openai.APIError):
            await ask("hi")
        return {"reward": 0}

    with pytest.raises(RunError, match=r"upstream_error.*fell off the bus"):
        await run_with(tmp_path, backend, agent, train={"steps": 5}, agent={"retries": 1})
    with Store.read(tmp_path / "run") as store:
        assert (store.run()["status"], store.steps()) == ("failed", [])


async def test_one_bad_row_does_not_end_the_run(tmp_path, backend):
    rewards = itertools.cycle([0, 1])

    @rft_handler
    async def agent(payload):
        await ask("hi")
        return {"reward": next(rewards) / len(payload["prompt"].replace("bad", ""))}

    train = {"groups_per_step": 1, "epochs": 1}
    summary = await run_with(tmp_path, backend, agent, "a", "bad", "c", train=train)
    outcomes = Counter(outcome for step in summary.steps for outcome in step.groups.values())
    assert (summary.status, outcomes) == ("completed", {"trained": 2, "flat": 1})


async def test_invalid_rewards_are_reported_and_left_out(tmp_path, backend):
    agent = rewarding(-1, -1, None, math.nan, math.inf, [])
    summary = await run_with(
        tmp_path, backend, agent, train={"group_size": 6}, agent={"retries": 0}
    )

    step = summary.steps[0]
    assert (step.groups, step.reward_mean) == ({0: "flat"}, -1)
    assert step.failures == {"invalid_reward": 3, "no_reward": 1}
    assert not backend.batches


async def test_flat_groups_are_explained_and_count_no_update(tmp_path, backend):
    @rft_handler
    async def agent(payload):
        await ask("hi")
        return {"reward": float(payload["prompt"] == "easy")}

    summary = await run_with(tmp_path, backend, agent, "easy", "hard", "harder")

    (warning,) = (w for w in warnings_of(summary.steps[0]) if "No group has signal" in w)
    assert "Always solved: 1 of 3" in warning
    assert "Never solved: 2 of 3" in warning
    assert (summary.steps[0].policy_step, backend.batches) == (0, [])
    assert "Nothing was learned" in str(summary)
    assert all(trajectory.rollout.consumed for trajectory in trajectories(tmp_path))


async def test_running_out_of_tokens_is_a_miss(tmp_path, backend, vllm):
    vllm.script(Reply("Well, ", finish_reason="length"))
    rewards = iter([3, 5, 7])

    @rft_handler
    async def agent(payload):
        if (await ask("hi")).finish_reason == "length":
            raise ValueError("no answer")
        return {"reward": next(rewards)}

    summary = await run_with(tmp_path, backend, agent)
    assert rewards_of(backend.batches[0]) == [[0, 3, 5, 7]]
    assert summary.steps[0].failures == {"out_of_tokens": 1}
    assert len(vllm.requests) == 4


async def test_a_chosen_penalty_replaces_the_retry(tmp_path, backend):
    agent = rewarding(1, 1, 1, 1)
    crashes = iter([True])

    @rft_handler
    async def crashing(payload):
        result = await agent.__wrapped__(payload)
        if next(crashes, False):
            raise KeyError("team")
        return result

    await run_with(tmp_path, backend, crashing, agent={"error_reward": -2})
    assert rewards_of(backend.batches[0]) == [[-2, 1, 1, 1]]


async def test_an_agent_that_never_calls_the_policy_is_told_so(tmp_path, backend):
    with pytest.raises(RunError, match=r"no_model_call.*adapter"):
        await run_with(tmp_path, backend, rft_handler(lambda payload: {"reward": 1}))


async def test_each_epoch_is_a_new_shuffle_of_every_task(tmp_path, backend):
    prompts = [str(number) for number in range(7)]
    train = {"epochs": 2, "groups_per_step": 3, "group_size": 2}
    summary = await run_with(tmp_path, backend, rewarding(0, 1), *prompts, train=train)

    by_group = {t.rollout.slot.group: t.turns[0].request for t in trajectories(tmp_path)}
    order = [by_group[group]["messages"][0]["content"] for group in range(14)]
    assert sorted(order[:7]) == sorted(order[7:]) == prompts
    assert order[:7] != order[7:]
    assert [len(step.groups) for step in summary.steps] == [3, 3, 3, 3, 2]


async def test_validation_runs_before_during_and_after_and_is_never_trained_on(
    tmp_path, backend, vllm
):
    vllm.respond = lambda request: request["model"]
    coin = itertools.cycle([0, 1])

    @rft_handler
    async def agent(payload):
        policy = (await ask(payload["prompt"])).message.content
        if payload["prompt"] == "broken":
            raise TimeoutError
        return {"reward": next(coin) if payload["prompt"] == "a" else float(policy == "policy@2")}

    summary = await run_with(
        tmp_path, backend, agent, validation=["v", "broken"], train={"steps": 3}, eval={"every": 2}
    )

    assert [(e.step, e.pass_at_1) for e in summary.evals] == [(0, 0), (2, 1), (3, 0)]
    assert summary.evals[0].failures == {Cause.ENVIRONMENT_ERROR.value: 3}
    assert backend.kept[-1] == {2, 3}
    for trajectory in trajectories(tmp_path, split="validation"):
        assert not trajectory.rollout.consumed
        assert trajectory.turns[0].request["temperature"] == 0
