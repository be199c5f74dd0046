"""Unmodified clients, each through a tool call and back."""

import asyncio
import json

import anthropic
import boto3
import openai
import pydantic
import pytest
from botocore.config import Config
from openai.lib.streaming.chat import ChatCompletionStreamState

from rftkit.records import Status
from rftkit.runtime.http import delivery
from tests.support.fake_vllm import Error, Reply, call
from tests.support.runtime import ADD, HELLO, SCHEMA

streamed_and_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def check_round_trip(h, live):
    """Whatever the API, the model must be shown the same two requests."""
    made = call("add", a=1)
    h.vllm.script(Reply("Adding.", [made], "Hm."), "It is 2.")

    def check():
        first, second = h.turns(live)
        assert first.request["tools"] == second.request["tools"] == [ADD]
        assert first.request["messages"] == [{"role": "system", "content": "Be brief."}, *HELLO]
        reply, result = second.request["messages"][2:]
        [resent] = reply["tool_calls"]
        assert (reply["content"], reply["reasoning"]) == ("Adding.", "Hm.")
        assert json.loads(resent["function"]["arguments"]) == {"a": 1}
        assert result == {"role": "tool", "content": "2", "tool_call_id": made["id"]}

    return check


@pytest.fixture
def aws(h, live):
    config = Config(retries={"total_max_attempts": 1})
    client = boto3.client("sagemakerjobruntime", endpoint_url=h.runtime.url, config=config)

    def invoke(operation, **fields):
        named = {"JobArn": h.runtime.job_arn, "TrajectoryId": live.wire_id, **fields}
        reply = getattr(client, operation)(**named)
        return reply["Body"].read().decode() if "Body" in reply else None

    async def send(operation, **fields):
        return await asyncio.to_thread(invoke, operation, **fields)

    send.errors = client.exceptions
    return send


@streamed_and_not
async def test_openai_chat(gpt, check_round_trip, stream):
    async def ask(messages):
        request = {"model": "gpt-5", "messages": messages, "tools": [ADD]}
        if not stream:
            return await gpt.chat.completions.create(**request)
        state, usage = ChatCompletionStreamState(), {"include_usage": True}
        async for chunk in await gpt.chat.completions.create(
            **request, stream=True, stream_options=usage
        ):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    [choice] = (await ask(messages)).choices
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm.")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "2"}
    final = await ask([*messages, choice.message, result])
    assert (final.choices[0].message.content, final.usage.completion_tokens) == ("It is 2.", 9)
    check_round_trip()


@streamed_and_not
async def test_openai_responses(gpt, check_round_trip, stream):
    async def ask(items):
        tool = {"type": "function", **ADD["function"]}
        request = {"model": "gpt-5", "instructions": "Be brief.", "input": items, "tools": [tool]}
        if not stream:
            return await gpt.responses.create(**request)
        async with gpt.responses.stream(**request) as events:
            return await events.get_final_response()

    first = await ask("Hi")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "2"}
    assert (await ask([*HELLO, *first.output, result])).output_text == "It is 2."
    check_round_trip()


@streamed_and_not
async def test_anthropic_messages(claude, check_round_trip, stream):
    async def ask(messages):
        tool = {"name": "add", "description": "Add.", "input_schema": SCHEMA}
        request = {"model": "claude", "max_tokens": 99, "system": "Be brief.", "tools": [tool]}
        if not stream:
            return await claude.messages.create(messages=messages, **request)
        async with claude.messages.stream(messages=messages, **request) as events:
            return await events.get_final_message()

    first = await ask(HELLO)
    assert (first.stop_reason, first.content[2].input) == ("tool_use", {"a": 1})
    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "2"}
    history = [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    final = await ask([*HELLO, *history])
    assert (final.content[0].text, final.stop_reason) == ("It is 2.", "end_turn")
    assert final.usage.output_tokens == 9
    check_round_trip()


async def test_boto3_makes_all_four_calls(h, live, aws, check_round_trip):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    body = await aws("sample", Body=json.dumps({"messages": messages, "tools": [ADD]}))
    message = json.loads(body)["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "2"}
    request = json.dumps({"messages": [*messages, message, result], "tools": [ADD]})
    events = await aws("sample_with_response_stream", Body=request)
    assert '"content":"It is 2."' in events and events.endswith("data: [DONE]\n\n")
    for _ in range(2):
        await aws("complete_rollout")
        await aws("update_reward", Rewards=[0.0, 1.0])
    rollout = await h.runtime.settle(live)
    assert (rollout.status, rollout.rewards) == (Status.REWARD_RECEIVED, [0.0, 1.0])
    check_round_trip()


async def test_boto3_raises_typed_errors_with_sagemakers_messages(h, aws):
    errors, body, job = aws.errors, json.dumps({"messages": HELLO}), h.runtime.job_arn

    async def refused(kind, message, operation, **fields):
        with pytest.raises(kind, match=message):
            await aws(operation, **fields)

    invalid = errors.ValidationException
    h.vllm.script(Error(500), Error(429))
    await refused(errors.InternalServiceError, "answered 500", "sample", Body=body)
    streamed = "sample_with_response_stream"
    await refused(errors.ThrottlingException, "answered 429", streamed, Body=body)
    await refused(invalid, "Could not find job with jobArn", "sample", Body=body, JobArn=job + "2")
    elsewhere = job.replace("us-west-2", "eu-west-1")
    await refused(
        invalid, "does not match the current region", "complete_rollout", JobArn=elsewhere
    )
    missing = errors.ResourceNotFoundException
    await refused(
        missing, "Trajectory x not found for account", "complete_rollout", TrajectoryId="x"
    )
    await refused(invalid, "Rewards list cannot be empty", "update_reward", Rewards=[])
    await refused(
        invalid, "1 validation error detected: Value 'done'", "complete_rollout", Status="done"
    )
    await refused(invalid, "at 'trajectoryId' failed", "complete_rollout", TrajectoryId="x" * 257)
    await aws("complete_rollout", Status="failed")
    await refused(invalid, "to ready from current status: failed", "complete_rollout")
    await refused(invalid, "to reward_received from current status", "update_reward", Rewards=[0])
    await refused(invalid, "not in valid status", "sample", Body=body)


async def test_boto3_raises_a_conflict_for_a_reused_token(aws):
    await aws("update_reward", Rewards=[1], ClientToken="t")
    with pytest.raises(aws.errors.ConflictException):
        await aws("update_reward", Rewards=[2], ClientToken="t")


async def test_schemas_and_forced_tools_reach_the_model_from_every_api(h, gpt, claude):
    class Sum(pydantic.BaseModel):
        a: int

    h.vllm.respond = lambda request: '{"a": 2}'
    chat = await gpt.chat.completions.parse(model="m", messages=HELLO, response_format=Sum)
    response = await gpt.responses.parse(model="m", input="Hi", text_format=Sum)
    message = await claude.messages.parse(
        model="m", max_tokens=99, messages=HELLO, output_format=Sum
    )
    assert (
        chat.choices[0].message.parsed
        == response.output_parsed
        == message.parsed_output
        == Sum(a=2)
    )
    schemas = [request["response_format"]["json_schema"]["schema"] for request in h.vllm.requests]
    assert [schema["required"] for schema in schemas] == [["a"]] * 3

    named = {"type": "function", "name": "add"}
    await gpt.responses.create(model="m", input="Hi", tools=[named], tool_choice=named)
    for choice in ({"type": "tool", "name": "add"}, {"type": "any"}):
        tools = [{"name": "add", "input_schema": SCHEMA}]
        await claude.messages.create(
            model="m", max_tokens=99, messages=HELLO, tools=tools, tool_choice=choice
        )
    forced = {"type": "function", "function": {"name": "add"}}
    assert [r["tool_choice"] for r in h.vllm.requests[3:]] == [forced, forced, "required"]


async def test_every_api_says_why_a_reply_ended(h, gpt, claude):
    response = await gpt.responses.create(model="m", input="Hi", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    message = await claude.messages.create(model="m", max_tokens=2, messages=HELLO)
    assert message.stop_reason == "max_tokens"
    h.vllm.script(Reply("a", edit=lambda reply: reply["choices"][0].update(stop_reason="END")))
    message = await claude.messages.create(
        model="m", max_tokens=9, messages=HELLO, stop_sequences=["END"]
    )
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "END")


async def test_state_and_tools_that_live_at_a_provider_are_refused_by_name(gpt):
    with pytest.raises(openai.BadRequestError, match="`conversation`"):
        await gpt.responses.create(model="m", input="Hi", conversation="conv_1")
    with pytest.raises(openai.BadRequestError, match=r"`tools\[0\]`"):
        await gpt.responses.create(model="m", input="Hi", tools=[{"type": "web_search"}])


async def test_an_error_after_a_stream_began_is_raised_by_every_client(h, gpt, claude, monkeypatch):
    monkeypatch.setattr(delivery, "HEARTBEAT_SECONDS", 0.01)

    async def fail_slowly(request):
        await asyncio.sleep(0.2)
        return Error(500, "Engine died")

    h.vllm.respond = fail_slowly
    for opening in (
        gpt.chat.completions.create(model="m", messages=HELLO, stream=True),
        gpt.responses.create(model="m", input="Hi", stream=True),
        claude.messages.create(model="m", max_tokens=9, messages=HELLO, stream=True),
    ):
        with pytest.raises((openai.APIError, anthropic.APIError), match="Engine died"):
            async for _ in await opening:
                pass


async def test_anthropics_client_takes_the_rollouts_base_url(h, live, claude):
    client = claude.with_options(base_url=h.base_url(live), api_key="unused")
    await client.messages.create(model="m", max_tokens=9, messages=HELLO)
    assert len(h.turns(live)) == 1


async def test_models_can_be_listed_and_any_name_looked_up(h, live, gpt, claude):
    for client in (gpt, claude, claude.with_options(base_url=h.base_url(live))):
        assert [model.id async for model in client.models.list()] == ["default"]
        assert (await client.models.retrieve("Qwen/Qwen3-8B")).id == "Qwen/Qwen3-8B"


async def test_anthropics_tool_runner_falls_back_from_threads(h, live, claude):
    @anthropic.beta_async_tool
    async def add(a: int) -> str:
        """Adds one."""
        return str(a + 1)

    h.vllm.script(Reply(None, [call("add", a=1)]), "It is 2.")
    runner = claude.beta.messages.tool_runner(model="m", max_tokens=99, messages=HELLO, tools=[add])
    assert (await runner.until_done()).content[0].text == "It is 2."
    assert [m["role"] for m in h.turns(live)[1].request["messages"]] == [
        "user",
        "assistant",
        "tool",
    ]
    assert (await h.runtime.settle(live, [1])).status is Status.REWARD_RECEIVED
