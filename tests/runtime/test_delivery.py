"""Only a reply that the agent received is a turn."""

import asyncio
import threading

import openai
import pytest

from rftkit.records import Cause
from rftkit.runtime.http import delivery
from tests.support.fake_vllm import Error, Reply, call
from tests.support.runtime import ADD, HELLO, until

RETRY_HEADERS = [{"X-Stainless-Retry-Count": "1"}, {"amz-sdk-request": "attempt=2; max=3"}]


def said(h, live):
    return [turn.response["choices"][0]["message"]["content"] for turn in h.turns(live)]


async def held(h, live, text, **fields):
    """A call that has reached the model, and the event that lets the model answer it."""
    gate, seen = threading.Event(), len(h.vllm.requests)
    h.vllm.script(Reply(text, gate=gate))
    task = asyncio.create_task(h.chat(live, **fields))
    await until(lambda: len(h.vllm.requests) > seen)
    return task, gate


async def test_streamed_and_not_leave_identical_records(h):
    live = await h.open()
    h.vllm.script(*[Reply("Adding.", [call("add", a=1), call("add", a=2)], "Hm.")] * 2)
    await h.chat(live, tools=[ADD])
    await h.chat(live, tools=[ADD], stream=True, stream_options={"include_usage": True})
    whole, streamed = h.turns(live)
    for field in ("request", "prompt_token_ids", "token_ids", "logprobs", "policy_step"):
        assert getattr(whole, field) == getattr(streamed, field)
    assert whole.response["choices"] == streamed.response["choices"]
    assert whole.response["usage"] == streamed.response["usage"]


@pytest.mark.parametrize("stream", [False, True])
async def test_hanging_up_stops_the_model_and_records_nothing(h, stream):
    live = await h.open()
    task, _ = await held(h, live, "Lost", stream=stream)
    task.cancel()
    await until(lambda: h.vllm.abandoned)
    assert live.last_call_failure.cause is Cause.UPSTREAM_ERROR
    await h.chat(live)
    assert (said(h, live), live.last_call_failure) == (["Hello."], None)


async def test_dropping_the_slower_of_two_calls_is_no_failure(h):
    live = await h.open()
    slower, _ = await held(h, live, "Slow")
    await h.chat(live)
    slower.cancel()
    await until(lambda: h.vllm.abandoned)
    assert live.last_call_failure is None


@pytest.mark.parametrize("ending", ["hang up", "complete"])
async def test_a_turn_stored_too_late_for_its_agent_is_left_out(h, monkeypatch, ending):
    live, stored, go_on = await h.open(), asyncio.Event(), asyncio.Event()
    add_turn = h.runtime._recorder.add_turn

    async def slowly(*turn):
        await add_turn(*turn)
        stored.set()
        await go_on.wait()

    monkeypatch.setattr(h.runtime._recorder, "add_turn", slowly)
    task = asyncio.create_task(h.chat(live))
    await stored.wait()
    if ending == "hang up":
        task.cancel()
        await until(lambda: not h.turns(live))
    else:
        await h.complete(live)
        assert h.turns(live) == []
        go_on.set()
        assert (await task).status == 400


@pytest.mark.parametrize("retrying", RETRY_HEADERS)
async def test_a_retry_replaces_the_reply_that_was_lost_on_its_way(h, retrying):
    live = await h.open()
    h.vllm.script("Lost", "Retried", "Asked again")
    await h.chat(live)
    await h.chat(live, headers=retrying)
    await h.chat(live, headers={"X-Stainless-Retry-Count": "0"})
    assert said(h, live) == ["Retried", "Asked again"]


async def test_a_retry_after_an_error_spares_an_equal_call_that_was_answered(h):
    live = await h.open()
    h.vllm.script("First", Error(), "Second")
    await h.chat(live)
    await h.chat(live)
    await h.chat(live, headers=RETRY_HEADERS[0])
    assert said(h, live) == ["First", "Second"]


async def test_a_retry_replaces_a_call_that_a_proxy_still_holds_open(h):
    live = await h.open()
    first, _ = await held(h, live, "Lost")
    await h.chat(live, headers=RETRY_HEADERS[0])
    assert (await first).status == 409
    assert (said(h, live), live.last_call_failure) == (["Hello."], None)


async def test_a_long_generation_does_not_trip_a_streaming_clients_timeout(h, monkeypatch):
    monkeypatch.setattr(delivery, "HEARTBEAT_SECONDS", 0.05)

    async def slowly(request):
        await asyncio.sleep(3)
        return "At last."

    h.vllm.respond = slowly
    live = await h.open()
    async with openai.AsyncOpenAI(base_url=h.base_url(live), api_key="-", max_retries=0) as client:
        chunks = await client.chat.completions.create(
            model="m", messages=HELLO, stream=True, timeout=2
        )
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
    assert [text] == said(h, live) == ["At last."]
