"""What `check` says of who is being trained, and of the tools that ran."""

import json
import random
from dataclasses import asdict

import aiohttp
import pytest

from rftkit import current_rollout, rft_handler
from rftkit.training.diagnostics.calls import CallKind, ToolUse
from rftkit.training.diagnostics.preflight import check
from tests.adapters.callers import BUILDERS
from tests.support.fake_vllm import Reply, call
from tests.support.training import config_for

HI = {"role": "user", "content": "Hi"}


async def post(route, **body):
    rollout = current_rollout()
    async with (
        aiohttp.ClientSession(headers=rollout.headers, raise_for_status=True) as session,
        session.post(f"{rollout.base_url}/{route}", json=body) as reply,
    ):
        return await reply.json()


async def checked(folder, backend, work):
    @rft_handler
    async def agent(payload):
        await work()
        return {"reward": random.random()}

    config = config_for(folder, validation="v")
    return await check(config, 1, agent=agent, backends=lambda *_: backend)


@pytest.mark.parametrize("other", ["gpt-4.1", "claude"])
async def test_kinds_of_call_are_listed_and_a_second_model_is_a_warning(tmp_path, backend, other):
    async def work():
        system = [{"role": "system", "content": f"You help.\n{'Be kind. ' * 9}{random.random()}"}]
        for _ in range(2):
            await post("chat/completions", model="gpt-4.1", messages=[*system, HI])
        await post("messages", model=other, system="Play a customer.", messages=[HI], max_tokens=99)

    found = await checked(tmp_path, backend, work)

    helper = f"You help. {'Be kind. ' * 9}"[:60] + "..."
    assert found.calls == [CallKind("gpt-4.1", helper, 8), CallKind(other, "Play a customer.", 4)]
    assert f'\n           4 for {other}, "Play a customer."\n' in str(found)
    warned = ["(gpt-4.1, claude)" in text and "untrained()" in text for text in found.warnings]
    assert warned == [True] * (other == "claude")
    assert json.loads(json.dumps(asdict(found)))["calls"][1]["model"] == other


async def test_a_tool_ran_if_its_result_came_back(tmp_path, backend, vllm):
    async def work():
        example = call("spare")
        messages = [HI, {"role": "assistant", "tool_calls": [example]}]
        messages += [{"role": "tool", "tool_call_id": example["id"], "content": "An example."}, HI]
        tools = [{"type": "function", "function": {"name": name}} for name in ("spare", "add")]
        for _ in range(3):
            reply = await post("chat/completions", messages=messages, tools=tools)
            messages.append(message := reply["choices"][0]["message"])
            for each in message["tool_calls"]:
                messages.append({"role": "tool", "tool_call_id": each["id"], "content": "2"})

    vllm.respond = lambda _: Reply(tool_calls=[call("add"), call("invented")])
    found = await checked(tmp_path, backend, work)

    assert set(found.tools) == {
        ToolUse("add", offered=True, called=12, ran=8),
        ToolUse("spare", offered=True, called=0, ran=0),
        ToolUse("invented", offered=False, called=12, ran=0),
    }
    assert "Tools:     add ran 8 times, of 12 called\n           never called: spare" in str(found)


@pytest.mark.parametrize("name", BUILDERS)
async def test_an_adapter_says_which_model_was_asked_for(tmp_path, backend, name):
    _, ask = BUILDERS[name]("http://127.0.0.1:9")
    found = await checked(tmp_path, backend, lambda: ask("Hi"))

    assert [(kind.model == "the policy", kind.calls) for kind in found.calls] == [(False, 4)]
