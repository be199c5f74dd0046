"""Concurrency, deadlines and retries, at the level of a run."""

import asyncio
import itertools
import threading
from collections import Counter

import openai
import pytest

from rftkit import RolloutFeedbackClient, carry_rollout, current_rollout, rft_handler
from rftkit.errors import RunError
from rftkit.records import Cause
from rftkit_adapters.openai import wrap_client
from tests.support.fake_vllm import Reply
from tests.support.hosts import HOSTS
from tests.support.runtime import until
from tests.support.training import ask, rewards_of, run_with, trajectories, varied, warnings_of

blocking = wrap_client(openai.OpenAI(api_key="unused", base_url="http://127.0.0.1:9"))


def ask_blocking(text):
    blocking.chat.completions.create(model="prod", messages=[{"role": "user", "content": text}])


async def test_no_more_rollouts_run_at_once_than_the_concurrency(tmp_path, backend):
    running, seen = set(), []

    async def linger(prompt):
        running.add(current_rollout().id)
        seen.append(len(running))
        await until(lambda: max(seen) >= 3)
        running.remove(current_rollout().id)

    await run_with(tmp_path, backend, varied(linger), *"abc", agent={"concurrency": 3})
    assert (max(seen), len(seen)) == (3, 12)


async def test_32_rollouts_share_clients_and_threads_without_mix_ups(tmp_path, backend):
    started = []

    @rft_handler
    async def agent(payload):
        started.append(name := current_rollout().id)
        await until(lambda: len(started) == 32)
        await ask(name)
        await asyncio.get_running_loop().run_in_executor(None, carry_rollout(ask_blocking), name)
        return {"reward": started.index(name)}

    await run_with(tmp_path, backend, agent, train={"group_size": 32})

    assert rewards_of(backend.batches[0]) == [list(range(32))]
    for member in backend.batches[0][0]:
        said = [turn.request["messages"][0]["content"] for turn in member.turns]
        assert said == [started[int(member.reward)]] * 2


async def test_a_call_that_lost_its_rollout_stops_the_run_with_the_fix(tmp_path, backend, vllm):
    @rft_handler
    async def agent(payload):
        await asyncio.get_running_loop().run_in_executor(None, ask_blocking, "whose?")

    with pytest.raises(RunError, match="carry_rollout"):
        await run_with(tmp_path, backend, agent, agent={"retries": 0})
    assert not vllm.requests


async def test_a_late_attempt_is_refused_and_counted_and_its_retry_stands(tmp_path, backend):
    attempts, retried, refused = itertools.count(), threading.Event(), threading.Event()

    @rft_handler
    def agent(payload):
        attempt, feedback = next(attempts), RolloutFeedbackClient(payload["metadata"])
        ask_blocking("hi")
        if attempt == 0:
            assert retried.wait(60)
            with pytest.raises(openai.BadRequestError):
                ask_blocking("late")
            feedback.update_reward(100)
            refused.set()
            return
        feedback.report_complete(attempt)
        feedback.report_complete(attempt)
        if attempt == 2:
            retried.set()
            refused.wait(60)

    summary = await run_with(
        tmp_path, backend, agent, train={"group_size": 2}, agent={"timeout": 5}
    )

    assert rewards_of(backend.batches[0]) == [[1, 2]]
    assert summary.steps[0].failures == {"timeout": 1}
    assert summary.steps[0].metrics["late_calls"] >= 2
    assert "late calls refused" in summary.history()[0]
    (late,) = (t for t in trajectories(tmp_path) if t.rollout.failure)
    assert (late.rollout.rewards, late.rollout.consumed, len(late.turns)) == (None, False, 1)
    assert len({t.rollout.id for t in trajectories(tmp_path)}) == 3


async def test_a_step_ends_at_its_deadline_and_names_the_stuck_rollouts(tmp_path, backend, vllm):
    release, parts, stuck = threading.Event(), itertools.count(), []
    vllm.respond = lambda request: Reply("Hi.", gate=release if "silent" in str(request) else None)

    @rft_handler
    async def agent(payload):
        part = next(parts)
        await ask("hi")
        waits = [
            asyncio.Event().wait,
            lambda: asyncio.to_thread(release.wait),
            lambda: ask("silent"),
        ]
        if part < len(waits):
            stuck.append(current_rollout().id)
            await waits[part]()
        return {"reward": part}

    try:
        summary = await run_with(
            tmp_path, backend, agent, train={"group_size": 5}, agent={"timeout": 5, "retries": 0}
        )
    finally:
        release.set()

    assert rewards_of(backend.batches[0]) == [[3, 4]]
    assert summary.steps[0].failures == {"timeout": 3}
    assert all(name in warnings_of(summary.steps[0])[0] for name in [*stuck, "agent.timeout"])


async def test_a_worker_that_cannot_reach_the_runtime_is_diagnosed(tmp_path, backend):
    (tmp_path / "cut_off.py").write_text(
        "import asyncio\nfrom rftkit import rft_handler\n"
        "@rft_handler\nasync def handler(payload):\n    await asyncio.Event().wait()\n"
    )
    with (
        HOSTS["http"]("cut_off.py:handler", tmp_path) as table,
        pytest.raises(RunError, match=r"No model call reached http.*runtime\.public_url"),
    ):
        patience = {"first_call_timeout": 1, "timeout": 3600, "retries": 0}
        await run_with(tmp_path, backend, None, agent=table | patience)
    assert {t.rollout.failure.cause for t in trajectories(tmp_path)} == {Cause.NO_MODEL_CALL}


VANISHING = """
import os, random, sys
sys.path.append("tests/support/hosted_agents")
from chat import chat
from rftkit import current_rollout, rft_handler

@rft_handler(background=True)
def handler(payload):
    chat(current_rollout().base_url, "hi", current_rollout().headers)
    if os.path.exists(os.path.join(os.path.dirname(__file__), "doomed")):
        os._exit(1)
    return {"reward": random.random()}
"""


async def test_rollouts_on_a_host_that_accepts_and_vanishes_time_out_and_move(
    tmp_path, backend, pytestconfig
):
    for name in ("sound", "unsound"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "agent.py").write_text(VANISHING)
    (tmp_path / "unsound" / "doomed").touch()
    with (
        HOSTS["http"](f"{tmp_path}/sound/agent.py:handler", pytestconfig.rootpath) as sound,
        HOSTS["http"](f"{tmp_path}/unsound/agent.py:handler", pytestconfig.rootpath) as unsound,
    ):
        table = {"target": [sound["target"], unsound["target"]], "timeout": 5}
        summary = await run_with(tmp_path, backend, None, train={"group_size": 2}, agent=table)

    assert summary.steps[0].failures == {"timeout": 1}
    outcomes = Counter(t.rollout.status.value for t in trajectories(tmp_path))
    assert outcomes == {"reward_received": 2, "failed": 1}
    assert len(backend.batches[0][0]) == 2
