"""Rollouts that `production` or a named model answers, through every real client and framework."""

import asyncio
import inspect
import itertools
import time
from contextlib import suppress

import openai
import pytest

from rftkit import current_rollout, rft_handler, untrained
from rftkit.dispatch import Assignment
from rftkit.records import Cause, Policy, Sampling, Slot, Status, Task
from rftkit.rollouts.outside import outside_model
from rftkit.rollouts.outside.production import UNREADABLE
from rftkit.rollouts.usage import tokens_of
from rftkit_adapters.openai import wrap_client
from tests.adapters.callers import BUILDERS, KEY, user
from tests.support.capturing import captured
from tests.support.fake_job_runtime import in_turn

__all__ = ["captured"]

pytestmark = pytest.mark.filterwarnings("ignore:.*(Pydantic|Accessing the .model_)")

LIMITED = 429, "Slow down.", {"retry-after-ms": "1", "x-amzn-errortype": "ThrottlingException"}
_groups = itertools.count()


async def rollout(harness, handler, outside=None, prompt="hi"):
    """The trajectory of one rollout, with the payload that a dispatcher would send."""
    runtime, sampling = harness.runtime, Sampling(max_tokens=7)
    policy = Policy(outside.name if outside else "policy@3", 0)
    slot = Slot("task", "test", 0, next(_groups), 0)
    live = await runtime.open_rollout(slot, policy, sampling, outside)
    names = live.id, live.wire_id, Task("task", {"prompt": prompt}), sampling, policy.model
    where = runtime.job_arn, runtime.url, 60
    assignment = Assignment(*names, *where, answered_by=live.record.answered_by)
    with suppress(openai.OpenAIError):
        result = await asyncio.to_thread(rft_handler(handler), assignment.payload())
        if inspect.isawaitable(result):
            await result
    return harness.store.trajectory(live.id)


def asking_twice(name, url):
    ask, ask_async = BUILDERS[name](url)

    async def handler(payload):
        first = await asyncio.to_thread(ask, payload["prompt"])
        return float(first == await ask_async(f"{payload['prompt']} again") == "hello")

    return handler


@pytest.mark.parametrize("name", BUILDERS)
async def test_the_provider_gets_the_same_bytes_while_policy_rollouts_run_beside(
    name, harness, production, captured
):
    handler = asking_twice(name, production.url)
    # Some callers use one client from several event loops, where a kept connection is retried.
    production.headers = {"Connection": "close"}
    with untrained():  # The harness makes this process a trainer's.
        await handler({"prompt": "hi"})
    usual = [(call.path, call.raw) for call in production.calls]
    production.calls.clear()

    outsides = [outside_model("production"), None] * 3
    done = await asyncio.gather(*(rollout(harness, handler, each) for each in outsides))

    assert len(usual) == 2
    assert sorted((call.path, call.raw) for call in production.calls) == sorted(usual * 3)
    assert [request["max_tokens"] for request in harness.vllm.requests] == [7] * 6
    for each in done[::2]:
        assert (each.answered_by, each.rollout.rewards) == ("production", [1])
        said = [(t.request["messages"][-1]["content"], t.reply["content"]) for t in each.turns]
        assert said == [("hi", "hello"), ("hi again", "hello")]
    for each in done[1::2]:
        assert [turn.reply["content"] for turn in each.turns] == ["Hello."] * 2
    # A test task that was saved among production's calls would be trained on next time.
    assert not captured.exists()


@pytest.mark.parametrize("name", BUILDERS)
async def test_each_turn_has_the_providers_usage_and_its_latency(name, harness, production):
    def slowly(call):
        time.sleep(0.1)
        return {"content": "hello"}

    production.answer = slowly
    began = time.time()

    done = await rollout(harness, asking_twice(name, production.url), outside_model("production"))

    assert tokens_of([done]) == {"prompt_tokens": 6, "completion_tokens": 2}
    first, second = done.turns
    assert began < first.started_at < first.ended_at - 0.1
    assert first.ended_at < second.started_at < second.ended_at - 0.1 < time.time()
    assert [turn.finish_reason for turn in done.turns] == ["stop"] * 2


@pytest.mark.parametrize("name", BUILDERS)
async def test_a_rate_limit_is_waited_out_after_the_client_has_given_up(
    name, harness, production, monkeypatch
):
    # Without a header to go by, botocore sleeps for seconds between its own attempts.
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    handler = asking_twice(name, production.url)
    production.fault = in_turn(*[LIMITED] * 4, None, *[LIMITED] * 4)

    done = await rollout(harness, handler, outside_model("production"))

    assert (done.rollout.rewards, len(done.turns)) == ([1], 2)
    assert len({call.raw for call in production.calls}) == 2
    assert sum(call.reply_id is not None for call in production.calls) == 2


@pytest.mark.parametrize("name", BUILDERS)
async def test_a_failure_that_the_agent_hides_is_not_held_against_production(
    name, harness, production
):
    ask, _ = BUILDERS[name](production.url)
    production.fault = lambda call: (401, "The key has expired.")

    def handler(payload):
        with suppress(Exception):
            ask("hi")
        return 0

    done = await rollout(harness, handler, outside_model("production"))

    assert done.rollout.failure.cause is Cause.UPSTREAM_ERROR
    assert "The key has expired" in done.rollout.failure.error


async def test_outside_a_rollout_a_rate_limit_is_the_agents_to_handle(production, captured):
    client = wrap_client(openai.OpenAI(base_url=production.url, api_key=KEY, max_retries=0))
    production.fault = in_turn(LIMITED)

    with pytest.raises(openai.RateLimitError):
        rft_handler(lambda _: client.chat.completions.create(model="m", messages=user("hi")))({})


async def test_an_agent_that_calls_the_trainer_is_refused_and_not_given_the_policy(harness):
    def handler(payload):
        ours = current_rollout()
        client = openai.OpenAI(base_url=ours.base_url, api_key=ours.api_key)
        client.chat.completions.create(model=ours.model, messages=user("hi"))

    done = await rollout(harness, handler, outside_model("production"))

    assert (done.rollout.failure.cause, harness.vllm.requests) == (Cause.BAD_REQUEST, [])
    assert "Wrap its client" in done.rollout.failure.error


async def test_a_call_that_the_policy_could_not_take_still_has_its_reward(harness, production):
    client = wrap_client(openai.OpenAI(base_url=production.url, api_key=KEY))
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]

    def handler(payload):
        client.chat.completions.create(model="m", messages=user(image))
        return 1

    done = await rollout(harness, handler, outside_model("production"))

    assert done.rollout.status is Status.REWARD_RECEIVED
    assert "image_url" in done.turns[0].request[UNREADABLE]


def test_sagemaker_cannot_ask_for_productions_calls(sagemaker):
    payload = sagemaker.payload()
    payload["metadata"]["answered_by"] = "production"

    assert rft_handler(lambda _: current_rollout().answered_by)(payload) == "policy"


@pytest.mark.parametrize("name", BUILDERS)
async def test_a_named_model_gets_the_agents_own_settings(name, harness, production):
    named = outside_model("openai/big", production.url)

    done = await rollout(harness, asking_twice(name, "http://127.0.0.1:9"), named)

    assert (done.answered_by, done.rollout.rewards) == ("openai/big", [1])
    for call in production.calls:
        limit = call.body.get("max_tokens") or call.body["max_completion_tokens"]
        assert (call.body["model"], call.body["temperature"], limit) == ("big", 0.123, 999)
        assert "top_p" not in call.body
