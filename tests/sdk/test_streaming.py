"""Handlers that are generators."""

import asyncio
import contextvars
import inspect
from contextlib import aclosing

import openai
import pytest

from rftkit import current_rollout, rft_handler, rollout_for_model_call, untrained
from rftkit_adapters.openai import wrap_client


@pytest.fixture(params=["sync", "async", "returned", "returned async"])
def read(request):
    """Reads up to `limit` events of a generator function, decorated as this kind of handler."""

    def read_sync(function, payload, limit=99):
        handler = function if request.param == "sync" else lambda payload: function(payload)
        stream, events = rft_handler(handler)(payload), []
        # As a server does: each step in a context of its own.
        while len(events) < limit and (e := contextvars.Context().run(next, stream, None)):
            events.append(e)
        stream.close()
        return events

    async def read_async(function, payload, limit=99):
        async def generator(payload):
            inner = function(payload)
            try:
                for event in inner:
                    yield event
            finally:
                inner.close()

        handler = generator if request.param == "async" else lambda payload: generator(payload)
        events = []
        async with aclosing(rft_handler(handler)(payload)) as stream:
            async for event in stream:
                assert current_rollout() is None
                events.append(event)
                if len(events) == limit:
                    break
        return events

    if "async" in request.param:
        return lambda *args: asyncio.run(read_async(*args))
    return read_sync


def test_the_last_event_with_a_reward_is_the_result(read, service):
    def handler(payload):
        yield {"reward": 0.1}
        yield current_rollout().id
        yield {"reward": 0.9}
        yield 42

    assert read(handler, service.payload()) == [{"reward": 0.1}, "r1", {"reward": 0.9}, 42]
    assert service.reports() == [{"Status": "ready"}, {"Rewards": [0.9]}]


def test_production_streams_pass_through(read, service):
    def handler(payload):
        yield {"rollout": current_rollout(), "reward": 1}

    assert read(handler, {"prompt": "hi"}) == [{"rollout": None, "reward": 1}]
    assert service.calls == []


def test_an_error_mid_stream_fails_the_rollout(read, service):
    def handler(payload):
        yield {"reward": 1}
        raise ValueError("late")

    with pytest.raises(ValueError, match="late"):
        read(handler, service.payload())

    assert [report["Error"] for report in service.reports()] == ["ValueError: late"]


def test_a_reader_that_hangs_up_cancels(read, service):
    cleaned_up_in = []

    def handler(payload):
        try:
            yield "first"
            yield {"reward": 1}
        finally:
            cleaned_up_in.append(current_rollout().id)

    read(handler, service.payload("r1"), 1)
    read(handler, service.payload("r2"), 2)

    assert [report["Cause"] for report in service.reports("r1")] == ["cancelled"]
    assert service.rewards == {"r2": [[1.0]]}
    assert cleaned_up_in == ["r1", "r2"]


def test_untrained_lasts_across_a_yield(read, service):
    def handler(payload):
        with untrained():
            yield "judging"
            yield repr(rollout_for_model_call())
        yield rollout_for_model_call().id

    assert read(handler, service.payload()) == ["judging", "None", "r1"]


def test_a_closed_rollout_ends_the_stream_as_skipped(read, service, production):
    client = wrap_client(openai.OpenAI(base_url=production.url, api_key="k"))
    service.status["r1"] = "failed"

    def handler(payload):
        yield client.chat.completions.create(model="prod", messages=[])

    assert [event["status"] for event in read(handler, service.payload())] == ["skipped"]
    assert service.reports() == []


def test_a_generator_may_return_its_reward(service):
    @rft_handler
    def handler(payload):
        return (yield "how good?")

    stream = handler(service.payload())
    next(stream)
    with pytest.raises(StopIteration):
        stream.send(0.5)

    assert inspect.isgeneratorfunction(handler)
    assert service.rewards == {"r1": [[0.5]]}


async def test_cancelling_the_reader_cancels_the_rollout(service):
    started = asyncio.Event()

    @rft_handler
    async def handler(payload):
        started.set()
        yield await asyncio.Event().wait()

    reading = asyncio.ensure_future(anext(handler(service.payload())))
    await started.wait()
    reading.cancel()
    with pytest.raises(asyncio.CancelledError):
        await reading

    assert [report["Cause"] for report in service.reports()] == ["cancelled"]
