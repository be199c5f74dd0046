"""What every dispatcher must do, against the real runtime and store."""

import asyncio
import itertools
import threading

import pytest
import pytest_asyncio

from rftkit.dispatch import Accepted, Replied
from rftkit.records import Cause, Failure, Status
from tests.support.dispatch import AGENTS, cancel, rigged
from tests.support.fake_vllm import Reply
from tests.support.hosts import HOSTS
from tests.support.runtime import until

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=HOSTS)
async def hosted(request, tmp_path_factory):
    with HOSTS[request.param]("scripted.py:any_shape", AGENTS) as table:
        table["grader"] = "grade.py:grade"  # Never called here, but it makes hosts send results.
        async with rigged(tmp_path_factory.mktemp("contract"), **table) as rig:
            rig.host = request.param
            yield rig


@pytest.fixture
def rig(hosted, tmp_path):
    own, hosted.folder = hosted.folder, tmp_path
    yield hosted
    hosted.release()
    hosted.folder = own


@pytest.mark.parametrize("shape", ["handler", "sync_handler", "streaming", "background"])
async def test_a_rollout_runs_once_and_its_turn_and_reward_are_stored(rig, shape):
    ended = await rig.run(shape=shape, prompt="Grüße\n✓", reward=0.75)

    answers_later = shape == "background" or (shape, rig.host) == ("streaming", "lambda")
    assert ended.outcome == (Accepted() if answers_later else Replied([0.75]))
    assert (ended.rollout.status, ended.rollout.rewards) == (Status.REWARD_RECEIVED, [0.75])
    assert [turn.request["messages"][0]["content"] for turn in ended.turns] == ["Grüße\n✓"]
    assert len(rig.traces("started")) == 1


@pytest.mark.parametrize("shape", ["handler", "sync_handler"])
async def test_rollouts_run_at_once_without_mix_ups(rig, shape):
    vllm, gate = rig.harness.vllm, threading.Event()
    seen = len(vllm.requests)
    vllm.script(*itertools.repeat(Reply("Hello.", gate=gate), 32))
    everyone = asyncio.gather(*(rig.run(shape=shape, prompt=f"p{n}", reward=n) for n in range(32)))
    await until(lambda: len(vllm.requests) == seen + 32)
    gate.set()

    for n, ended in enumerate(await everyone):
        assert ended.rollout.rewards == [n]
        assert [turn.request["messages"][0]["content"] for turn in ended.turns] == [f"p{n}"]


async def test_an_exception_is_an_outcome_that_hides_the_secret(rig):
    ended = await rig.run(**{"raise": "no luck with {key}"})

    assert ended.outcome.cause is Cause.AGENT_ERROR
    assert f"{ended.rollout.id}." not in ended.outcome.error
    assert "no luck" in ended.rollout.failure.error
    assert ended.rollout.rewards is None
    assert len(rig.traces("started")) == 1


async def test_a_failure_in_the_background_reaches_the_store(rig):
    ended = await rig.run(shape="background", **{"raise": "later"})

    assert ended.outcome == Accepted()
    assert ended.rollout.failure.cause is Cause.AGENT_ERROR


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        ({"reward": [0, 1]}, Replied([0.0, 1.0])),
        (0.5, Replied([0.5])),
        ({"answer": 4}, Replied(None)),
        ({"status": "error", "error": "gave up"}, Failure(Cause.AGENT_ERROR, "gave up")),
    ],
)
async def test_a_result_becomes_an_outcome(rig, result, outcome):
    assert (await rig.run(result=result)).outcome == outcome


async def test_the_whole_result_comes_back_for_a_grader(rig):
    result = {"answer": ["Grüße", 4], "notes": {"sure": True}}

    assert (await rig.run(result=result)).outcome.result == result


@pytest.mark.parametrize("reward", ["high", []])
async def test_an_invalid_reward_is_not_a_zero(rig, reward):
    ended = await rig.run(reward=reward)

    assert ended.outcome.cause is Cause.INVALID_REWARD
    assert ended.rollout.rewards is None


async def test_a_large_task_and_a_large_reply_get_through(rig):
    text = "x" * 2**20
    ended = await rig.run(notes=text, result={"reward": 1, "transcript": text})

    assert ended.outcome == Replied([1.0])


async def test_stuck_rollouts_hold_up_neither_the_others_nor_their_deadline(rig):
    silent = Reply("Hello.", gate=threading.Event())
    seen = len(rig.harness.vllm.requests)
    rig.harness.vllm.script(silent)
    stuck = [await rig.begin(), await rig.begin(hang=True)]
    stuck.append(await rig.begin(shape="sync_handler", block=True))
    await until(lambda: len(rig.harness.vllm.requests) > seen)

    assert (await rig.run()).outcome == Replied([1.0])
    for task in stuck:
        await cancel(task)
    assert (await rig.run()).outcome == Replied([1.0])
    silent.gate.set()


@pytest.mark.parametrize("shape", ["handler", "background"])
async def test_cancelling_stops_the_agent_where_the_host_allows(rig, shape):
    if rig.host in ("agentcore", "lambda") or (rig.host, shape) == ("http", "background"):
        pytest.skip("The host is out of the dispatcher's reach.")
    await cancel(await rig.begin(shape=shape, hang=True))

    await until(lambda: rig.traces("cancelled"))


@pytest.mark.parametrize("shape", ["handler", "streaming", "background"])
async def test_causes_and_metrics_arrive(rig, shape):
    for row, cause in [
        ({"outage": True}, Cause.ENVIRONMENT_ERROR),
        ({"void": "The simulator is down."}, Cause.ENVIRONMENT_ERROR),
        ({"result": {"status": "error", "cause": "environment"}}, Cause.ENVIRONMENT_ERROR),
        ({"result": {"status": "skipped"}}, Cause.SKIPPED),
    ]:
        assert (await rig.run(shape=shape, **row)).rollout.failure.cause is cause
    ended = await rig.run(shape=shape, result={"reward": 1, "metrics": {"calls": 2}})
    assert ended.rollout.metrics == {"calls": 2}
