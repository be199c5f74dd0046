"""`previous_response_id`, answered from the rollout's own turns."""

import json

import openai
import pytest

from rftkit.records import Cause
from rftkit.runtime.rollouts.registry import Standalone
from rftkit.store.json_lines import rollout_line
from tests.support.fake_vllm import Reply, call
from tests.support.runtime import ADD, HELLO, running

TOOLS = [{"type": "function", **ADD["function"]}]
WRITTEN_CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def texts(request):
    return [message["content"] for message in request["messages"]]


async def ask(gpt, text, after=None, **fields):
    previous = after and after.id
    return await gpt.responses.create(
        model="m", input=text, previous_response_id=previous, **fields
    )


@pytest.mark.parametrize("native_tools", [True, False])
async def test_the_prompt_is_that_of_the_whole_history(h, live, gpt, native_tools):
    h.vllm.native_tools = native_tools
    h.vllm.script(Reply(None, [call("add", a=1)], "Hm.") if native_tools else WRITTEN_CALL)
    same = {"instructions": "Be brief.", "tools": TOOLS}

    first = await ask(gpt, HELLO, **same)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "2"}
    second = await ask(gpt, [result], first, **same)
    third = await ask(gpt, "Thanks", second, **same)
    history = [*HELLO, *first.output, result, *second.output, {"role": "user", "content": "Thanks"}]
    await ask(gpt, history, **same)

    *_, continued, whole = h.turns(live)
    assert continued.request == whole.request
    assert continued.prompt_token_ids == whole.prompt_token_ids
    assert third.previous_response_id == second.id


async def test_instructions_are_not_inherited_but_a_system_message_is(h, gpt):
    first = await ask(gpt, [{"role": "system", "content": "Stay."}, *HELLO], instructions="Old.")
    await ask(gpt, "More", first)
    await ask(gpt, "More", first, instructions="New.")

    plain, instructed = h.vllm.requests[1:]
    assert texts(plain) == ["Stay.", "Hi", "Hello.", "More"]
    assert texts(instructed) == ["New.", *texts(plain)]


async def test_any_earlier_reply_can_be_branched_from(h, gpt):
    first = await ask(gpt, "Hi")
    second = await ask(gpt, "Left", first)
    await ask(gpt, "Right", first)
    await gpt.responses.create(model="m", previous_response_id=second.id)

    assert texts(h.vllm.requests[2]) == ["Hi", "Hello.", "Right"]
    assert texts(h.vllm.requests[3]) == ["Hi", "Hello.", "Left", "Hello."]


async def test_only_the_rollouts_own_stored_responses_can_be_named(h, live, gpt):
    own = await ask(gpt, "Hi")
    others = await ask(gpt.with_options(api_key=(await h.open()).wire_id), "Another task")
    unstored = await ask(gpt, "Hi", store=False)
    chat = await gpt.chat.completions.create(model="m", messages=HELLO)

    for named in (others.id, unstored.id, chat.id, f"{own.id}0", "resp_from_production"):
        with pytest.raises(openai.BadRequestError, match="whole history") as raised:
            await gpt.responses.create(model="m", input="Hi", previous_response_id=named)
        assert raised.value.code == "previous_response_not_found"
    assert len(h.vllm.requests) == 4
    assert (await h.runtime.settle(live, [1])).failure.cause is Cause.BAD_REQUEST


async def test_a_reply_that_its_retry_replaced_cannot_be_named(gpt):
    lost = await ask(gpt, "Hi")
    await ask(gpt, "Hi", extra_headers={"X-Stainless-Retry-Count": "1"})

    with pytest.raises(openai.BadRequestError, match="previous_response_not_found"):
        await ask(gpt, "More", lost)


async def test_a_conversation_outlasts_a_restart_and_is_not_exported_twice(tmp_path):
    previous = None
    for text in ("One", "Two", "Three"):
        async with running(tmp_path / "run", standalone=Standalone(open=True)) as h:
            body = {"input": text, "previous_response_id": previous}
            previous = (await h.send("/rollout/r1/v1/responses", body)).json["id"]
            line = json.loads(rollout_line(h.store, h.store.trajectory("r1")))

    assert texts(line["turns"][2]["request"]) == ["One", "Hello.", "Two", "Hello.", "Three"]
    assert "conversation" not in line["turns"][2]
