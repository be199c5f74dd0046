"""Per-turn advantages, from the agent's rewards to the gradient."""

import math
from statistics import fmean

import pytest
from art.preprocessing.tokenize import tokenize_trajectory_groups

from rftkit import rft_handler
from rftkit.backends.trajectories import to_art
from rftkit.training.run import run
from tests.support.agents import in_this_process
from tests.support.fake_vllm import Error
from tests.support.tiny_models import save_model, tokenizer
from tests.support.training import (
    ask,
    client,
    config_for,
    rewards_of,
    run_with,
    trajectories,
    warnings_of,
)

PER_TURN = {"advantage": "per_turn"}


def scripted(*plans):
    """Each rollout takes a plan: how many calls to make, and the rewards to report."""
    upcoming = iter(enumerate(plans))

    @rft_handler
    async def agent(payload):
        number, (calls, rewards) = next(upcoming)
        for turn in range(calls):
            await ask(f"{number}.{turn}")
        return {"reward": rewards}

    return agent


@pytest.fixture(autouse=True)
def echo(vllm):
    vllm.respond = lambda request: request["messages"][-1]["content"]


def advantages(batch):
    """What ART gives the tokens of each reply, by the reply's text: `rollout.turn`."""
    results = tokenize_trajectory_groups(
        tokenizer(), list(map(to_art, batch)), False, scale_rewards=True
    )
    found = {}
    for result in results:
        trained = [t for t, on in zip(result.token_ids, result.assistant_mask, strict=True) if on]
        found[bytes(trained[:-1]).decode()] = result.advantage
    return found


async def test_advantages_match_values_worked_out_by_hand(tmp_path, backend):
    agent = scripted((2, [1, 0]), (2, [0, 1]), (3, [1, 2, 1]), (1, [2]))
    await run_with(tmp_path, backend, agent, train=PER_TURN)

    # Returns to go: first turns 1, 1, 4, 2 (mean 2, variance 1.5), second turns 0, 1, 3
    # (mean 4/3, variance 14/9). A return at the mean, and the only third turn, teach nothing.
    first, second = math.sqrt(1.5), math.sqrt(14)
    assert advantages(backend.batches[0]) == pytest.approx(
        {
            "0.0": -1 / first,
            "1.0": -1 / first,
            "2.0": 2 / first,
            "0.1": -4 / second,
            "1.1": -1 / second,
            "2.1": 5 / second,
        },
        abs=1e-5,
    )
    stored = {
        turn.reply["content"]: advantage
        for each in trajectories(tmp_path)
        for turn, advantage in zip(each.turns, each.rollout.credit.advantage, strict=True)
        if advantage
    }
    assert stored == pytest.approx(advantages(backend.batches[0]), abs=1e-5)
    assert sorted(each.rollout.credit.reward for each in trajectories(tmp_path)) == [1, 1, 2, 4]


@pytest.mark.parametrize(
    ("mode", "expected"), [("rollout", []), ("per_turn", [{"0.1": -1, "1.1": 1}])]
)
async def test_equal_totals_differ_by_turn(tmp_path, backend, mode, expected):
    agent = scripted((2, [1, 0]), (2, [0, 1]))
    await run_with(tmp_path, backend, agent, train={"advantage": mode, "group_size": 2})
    assert list(map(advantages, backend.batches)) == [pytest.approx(e, abs=1e-5) for e in expected]


@pytest.mark.parametrize("mode", ["rollout", "per_turn"])
async def test_three_rewards_for_two_turns(tmp_path, backend, mode):
    agent = scripted((2, [1, 1, 1]), (2, [1, 0]), (2, 0))
    train = {"advantage": mode, "group_size": 3}
    (step,) = (await run_with(tmp_path, backend, agent, train=train, agent={"retries": 0})).steps
    assert rewards_of(backend.batches[0]) == [[0, 1, 3] if mode == "rollout" else [0, 1]]
    assert any("3 rewards for 2 turns" in w for w in warnings_of(step)) == (mode == "per_turn")


async def test_the_turn_that_overflowed_is_not_favoured(tmp_path, backend, vllm):
    overflow = Error(400, "This model's maximum context length is 9 tokens.")
    vllm.respond = lambda r: overflow if (text := r["messages"][-1]["content"]) == "2.2" else text
    agent = scripted((2, [7, -2]), (2, [5, 1]), (3, None))
    await run_with(tmp_path, backend, agent, train={**PER_TURN, "group_size": 3})
    assert rewards_of(backend.batches[0]) == [[0, 5, 6], [-2, -2, 1]]


async def test_a_tiny_model_learns_both_turns(tmp_path):
    earned = []

    @rft_handler
    async def agent(payload):
        """The first reply should be ASCII, and the second should not."""
        messages, rewards = [], []
        for prompt, wanted in (("plain", True), ("??????", False)):
            messages.append({"role": "user", "content": prompt})
            reply = await client.chat.completions.create(model="prod", messages=messages)
            text = reply.choices[0].message.content
            messages.append({"role": "assistant", "content": text})
            rewards.append(float(text.isascii() == wanted))
        earned.append(rewards)
        return {"reward": rewards}

    train = {**PER_TURN, "steps": 16, "group_size": 24, "learning_rate": 0.01}
    tables = {"sampling": {"max_tokens": 1}, "backend": {"device": "cpu"}, "train": train}
    config = config_for(tmp_path, model=save_model(tmp_path / "model"), **tables)
    await run(config, tmp_path / "run", in_this_process(config, tmp_path / "run"), agent)

    before, after = (
        list(map(fmean, zip(*part, strict=True))) for part in (earned[:48], earned[-48:])
    )
    assert sum(after) > sum(before) + 0.5
    assert min(after) > 0.65  # one habit for both turns would leave one of them at 0.5 or less
