import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from rftkit import emit_reward, rft_handler
from rftkit.errors import UsageError
from rftkit_adapters.langchain import wrap_model
from tests.support.fake_job_runtime import tool_call


class Team(BaseModel):
    name: str


@pytest.fixture
def model(production):
    return wrap_model(ChatOpenAI(model="prod", base_url=production.url, api_key="k"))


def test_a_model_of_another_provider_is_swapped(service):
    model = wrap_model(FakeListChatModel(responses=["from production"]))
    handler = rft_handler(lambda payload: model.invoke("hi").content)

    assert (handler(service.payload()), handler({})) == ("hello", "from production")
    assert model.responses == ["from production"]


def test_the_first_call_adds_nothing_to_a_model_that_other_threads_may_be_reading(model, service):
    attributes = set(vars(model.policy()))
    assert rft_handler(lambda payload: model.invoke("hi").content)(service.payload()) == "hello"
    assert set(vars(model.policy())) == attributes


def test_rollouts_neither_read_nor_fill_the_cache(service, production):
    production.answer = lambda call: {"content": "from production"}
    cached = ChatOpenAI(model="prod", base_url=production.url, api_key="k", cache=InMemoryCache())
    model = wrap_model(cached)
    handler = rft_handler(lambda payload: model.invoke("hi").content)

    replies = [handler(each) for each in (service.payload("r1"), {}, service.payload("r2"), {})]

    assert replies == ["hello", "from production"] * 2
    assert (len(service.model_calls), len(production.calls)) == (2, 1)


async def test_a_langgraph_agent_with_tools(model, service):
    @tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        emit_reward(0.5)
        return a + b

    service.answer = lambda call: (
        {"content": "5"} if len(call.body["messages"]) > 1 else tool_call("add", a=2, b=3)
    )
    agent = create_agent(model, [add])

    @rft_handler
    async def handler(payload):
        events = agent.astream({"messages": "2 + 3"}, stream_mode="messages")
        return [message.content async for message, _ in events if message.content]

    assert await handler(service.payload()) == ["5", "5"]
    first, _ = service.model_calls
    assert first.body["tools"][0]["function"]["name"] == "add"
    assert service.reports()[-1]["TurnRewards"] == {first.reply_id: 0.5}


async def test_structured_output_and_batches(model, service, production):
    service.answer = lambda call: {"content": '{"name": "cards"}'}
    production.answer = lambda call: {"content": '{"name": "loans"}'}
    structured = model.with_structured_output(Team)

    @rft_handler
    async def handler(payload):
        return [await structured.ainvoke("hi"), *structured.batch(["a", "b"])]

    assert await handler(service.payload()) == [Team(name="cards")] * 3
    assert await handler({}) == [Team(name="loans")] * 3


async def test_parallel_branches_reward_their_own_turns(model, service):
    expected = {}

    async def branch(value):
        expected[(await model.ainvoke("hi")).response_metadata["id"]] = value
        while len(expected) < 2:
            await asyncio.sleep(0.01)
        emit_reward(value)

    @rft_handler
    async def handler(payload):
        await asyncio.gather(branch(1), branch(2))

    await handler(service.payload())

    assert service.reports()[-1]["TurnRewards"] == expected


def test_a_bound_model_is_refused_with_the_fix(production):
    bound = ChatOpenAI(model="prod", base_url=production.url, api_key="k").bind_tools([Team])

    with pytest.raises(UsageError, match="Wrap the model first"):
        wrap_model(bound)
