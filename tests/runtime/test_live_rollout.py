"""A rollout's states, from both sides: the agent's reports and the trainer's outcome."""

import asyncio
import threading

import pytest

from rftkit.records import Cause, Failure, Policy, Slot, Status
from tests.support.fake_vllm import Error, Reply
from tests.support.runtime import running, until

TIMEOUT = Failure(Cause.TIMEOUT, "No answer in 5 s.")


async def test_a_rollout_from_first_call_to_reward(h):
    live = await h.open()
    waits = [asyncio.create_task(wait()) for wait in (live.completed, live.closed)]
    assert not live.called
    await h.chat(live)
    assert live.called
    assert [wait.done() for wait in waits] == [False, False]
    assert (await h.complete(live)).json == {}
    assert [wait.done() for wait in waits] == [True, False]
    assert h.store.rollout(live.id).status is Status.READY
    assert (await h.reward(live, [0.5])).json == {}
    await asyncio.gather(*waits)
    rollout = await h.runtime.settle(live, rewards=[9.0], failure=TIMEOUT)
    assert (rollout.status, rollout.rewards) == (Status.REWARD_RECEIVED, [0.5])
    assert h.store.rollout(live.id) == rollout


async def test_cancelling_one_wait_leaves_the_others(h):
    live = await h.open()
    first, second = (asyncio.create_task(live.closed()) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    await h.complete(live, Status="failed")
    await second
    assert live.status is Status.FAILED


@pytest.mark.parametrize(
    ("outcome", "status"),
    [
        ({"rewards": [1.0]}, Status.REWARD_RECEIVED),
        ({"failure": TIMEOUT}, Status.FAILED),
        ({}, Status.READY),
    ],
)
async def test_once_the_trainer_settles_it_nothing_more_is_accepted(h, outcome, status):
    live = await h.open()
    rollout = await h.runtime.settle(live, **outcome)
    assert rollout.status is status
    assert (await h.reward(live, [2.0])).status == 400
    assert (await h.complete(live, Status="failed")).status == 400
    assert (await h.chat(live)).status == 400
    assert h.store.rollout(live.id) == rollout


async def test_a_timed_out_attempt_cannot_disturb_its_retry(h):
    slot = Slot("task", "train", 1, 0, 0)
    first, second = await h.open(slot), await h.open(slot)
    await h.runtime.settle(first, failure=TIMEOUT)
    await h.chat(second)
    for _ in range(2):
        assert (await h.complete(second)).status == 200
        assert (await h.reward(second, [1.0])).status == 200
    await h.runtime.settle(second)
    assert (await h.reward(second, [1.0])).status == 200
    assert h.runtime.late_calls == 0

    late = await h.chat(first)
    assert (late.status, late.headers["x-amzn-errortype"]) == (400, "ValidationException")
    assert late.json["Message"].startswith(f"Trajectory {first.id} is not in valid status")
    assert late.json["error"]["message"] == late.json["Message"]
    assert (await h.complete(first)).status == 400
    assert (await h.reward(first, [0.0])).json["Message"] == (
        f"Cannot transition trajectory {first.id} to reward_received from current status: failed"
    )
    assert h.runtime.late_calls == 3
    assert [rollout.rewards for rollout in h.store.rollouts()] == [None, [1.0]]


async def test_a_second_and_different_reward_is_refused(h):
    live = await h.open()
    await h.reward(live, [1], ClientToken="a")
    assert (await h.reward(live, [1.0], ClientToken="b")).status == 200
    assert (await h.reward(live, [2], ClientToken="b")).status == 400
    assert (await h.reward(live, [2], ClientToken="a")).status == 409
    assert h.store.rollout(live.id).rewards == [1.0]


async def test_of_racing_rewards_only_the_stored_one_is_acknowledged(h):
    live = await h.open()
    answers = await asyncio.gather(*(h.reward(live, [value]) for value in range(8)))
    accepted = [value for value, answer in enumerate(answers) if answer.status == 200]
    assert h.store.rollout(live.id).rewards == accepted


@pytest.mark.parametrize(
    "rewards", [[], [float("nan")], [float("inf")], ["1"], [True], 1, None, [1e308] * 2, [10**400]]
)
async def test_an_invalid_reward_changes_nothing(h, rewards):
    live = await h.open()
    answer = await h.reward(live, rewards)
    assert (answer.status, live.status) == (400, Status.PENDING)
    assert "Rewards" in answer.json["Message"]


@pytest.mark.parametrize(
    ("rewards", "by_turn", "merged"),
    [
        ([1], {0: 0.5}, [0.5, 0, 1]),
        ([], {1: 2, 2: 1}, [0, 2, 1]),
        ([1, 2, 3], {1: 0.5}, [1, 2.5, 3]),
        ([1], {"unknown": 2}, [0, 0, 3]),
        ([1, 2], {2: 4}, [1, 6]),
    ],
)
async def test_turn_rewards_merge_into_one_per_received_turn(h, rewards, by_turn, merged):
    live = await h.open()
    h.vllm.script("a", Error(), "b", "c")
    answers = [await h.chat(live) for _ in range(4)]
    ids = dict(enumerate(answer.json["id"] for answer in answers if answer.status == 200))
    named = {ids.get(turn, turn): value for turn, value in by_turn.items()}
    for _ in range(2):
        assert (await h.reward(live, rewards, TurnRewards=named)).status == 200
    assert h.store.rollout(live.id).rewards == merged


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        (None, Cause.AGENT_ERROR),
        ("cancelled", Cause.CANCELLED),
        ("invalid_reward", Cause.INVALID_REWARD),
        ("out_of_tokens", Cause.AGENT_ERROR),
    ],
)
async def test_an_agents_failure_keeps_its_cause_and_text(h, said, cause):
    live = await h.open()
    for _ in range(2):
        answer = await h.complete(live, Status="failed", Cause=said, Error="Half \ud83d")
        assert answer.status == 200
    assert h.store.rollout(live.id).failure == Failure(cause, "Half \\ud83d")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(Error(), Cause.UPSTREAM_ERROR), (Reply("x" * 600), Cause.OUT_OF_TOKENS)],
)
@pytest.mark.parametrize("reported", [True, False])
async def test_an_agent_error_is_blamed_on_the_call_that_caused_it(h, answer, cause, reported):
    live = await h.open()
    h.vllm.script(answer)
    await h.chat(live)
    if reported:
        await h.complete(live, Status="failed", Error="Boom")
    rollout = await h.runtime.settle(live, failure=Failure(Cause.AGENT_ERROR, "Boom"))
    assert rollout.failure == Failure(
        cause, f"{live.last_call_failure.error}\nThe agent reported: Boom"
    )


@pytest.mark.parametrize("reported", [True, False])
async def test_a_swallowed_outage_is_not_a_zero(h, reported):
    live = await h.open()
    h.vllm.script(Error(503, "Engine died"))
    await h.chat(live)
    if reported:
        assert (await h.complete(live)).status == 200
        assert (await h.reward(live, [0.0])).status == 200
        assert h.store.rollout(live.id).status is Status.FAILED
    rollout = await h.runtime.settle(live, rewards=[0.0])
    assert (rollout.status, rollout.rewards) == (Status.FAILED, [0.0])
    assert rollout.failure.cause is Cause.UPSTREAM_ERROR
    assert "Engine died" in rollout.failure.error


async def test_a_later_good_call_clears_the_failure(h):
    live = await h.open()
    h.vllm.script(Error())
    await h.chat(live)
    await h.chat(live)
    assert live.last_call_failure is None
    assert (await h.runtime.settle(live, rewards=[1.0])).status is Status.REWARD_RECEIVED


async def test_settling_abandons_calls_in_flight(h):
    live = await h.open()
    h.vllm.script(Reply("Never", gate=threading.Event()))
    call = asyncio.create_task(h.chat(live))
    await until(lambda: h.vllm.requests)
    assert (await h.runtime.settle(live, failure=TIMEOUT)).failure == TIMEOUT
    assert "not in valid status" in (await call).json["Message"]
    await until(lambda: h.vllm.abandoned)
    assert h.turns(live) == []


async def test_a_restart_interrupts_pending_rollouts_and_serves_new_weights(tmp_path):
    slot = Slot("task", "train", 2, 5, 1)
    async with running(tmp_path) as h:
        pending, rewarded = await h.open(slot, Policy("m@1", 1)), await h.open()
        await h.chat(pending)
        await h.chat(pending)
        await h.reward(rewarded, [1.0])
        keys = [headers["X-Rftkit-Sample-Key"] for headers in h.vllm.headers]
    async with running(tmp_path) as h:
        assert h.store.rollout(pending.id).failure.cause is Cause.INTERRUPTED
        assert (await h.chat(pending)).status == 400
        assert (await h.reward(rewarded, [1.0])).status == 200
        retry = await h.open(slot, Policy("m@2", 2))
        await h.chat(retry)
        keys.append(h.vllm.headers[0]["X-Rftkit-Sample-Key"])
        served = [(t.request["model"], t.policy_step) for t in h.turns(pending) + h.turns(retry)]
    assert served == [("m@1", 1), ("m@1", 1), ("m@2", 2)]
    assert keys == ["train/2/5/1/1/1", "train/2/5/1/1/2", "train/2/5/1/2/1"]
