"""Replies that a model of each family may write, and the message that its agent must then get."""

import json
from contextlib import asynccontextmanager
from typing import NamedTuple

from openai import AsyncOpenAI

from rftkit.chat.formats import has_malformed_call
from rftkit.records import Sampling, Slot
from rftkit.runtime import Runtime
from rftkit.store import Store
from tests.chat import test_recorded_replies
from tests.chat.test_families import TOOLS, USER, calling


class Message(NamedTuple):
    content: str | None
    reasoning: str | None = None
    calls: tuple = ()
    finish_reason: str = "stop"
    is_malformed: bool = False


class Case(NamedTuple):
    name: str
    request: dict
    prompt: list[int]
    tokens: list[int]
    message: Message


def cases_of(family, template):
    """Cases written in the template's own syntax, and then the family's recorded replies."""
    yield from _written(template)
    for recorded, name, *_ in test_recorded_replies.cases():
        if name == template.format.name and not template.format.in_prompt:
            yield _recorded(template, recorded)


def _case(template, name, text, tools=TOOLS, thinks=False, is_cut=False, **message):
    """With no `message`, the right one is what the chat format itself reads in the text."""
    words, variables = template.tokenizer, {"enable_thinking": thinks}
    prompt, tokens = template.prompt([USER], tools, variables), words.encode(text)
    content, reasoning, calls = template.parse(prompt, template.text(tokens), tools)
    if not message:
        message = {"content": content or (None if calls else ""), "reasoning": reasoning}
        message["calls"] = _plain(calls)
        message["is_malformed"] = has_malformed_call({"content": content})
    reason = "length" if is_cut else "tool_calls" if message.get("calls") else "stop"
    tokens += [] if is_cut else [words.eos_token_id]
    request = {"messages": [USER], "tools": tools, "max_tokens": len(tokens)}
    request["extra_body"] = {"chat_template_kwargs": variables}
    return Case(name, request, prompt, tokens, Message(**message, finish_reason=reason))


def _written(template):
    family, thinking = template.format.family, template.format.thinking
    call = _call_as_written(template)
    cut = call[: call.index("CUT") + len("CU")]
    made = (("plan", {"zip": "CUT"}),)
    answer = f"{family.answer}billing"

    def case(name, text, **fields):
        prompt = template.prompt([USER], TOOLS, {"enable_thinking": fields.get("thinks", False)})
        if template.thought_after(prompt) == "begun":
            is_thought = text.startswith(thinking.open)
            text = text.removeprefix(thinking.open) if is_thought else thinking.close + text
        return _case(template, name, text, **fields)

    yield case("an answer", answer, content="billing")
    yield case("a call", call, content=None, calls=made)
    yield case("a cut-off call", cut, is_cut=True, content=cut, is_malformed=True)
    yield case("a malformed call", cut, content=cut, is_malformed=True)
    if thinking:
        gap = "" if family.answer else "\n\n"
        # To gpt-oss a call is a message of its own, so it can draft only the arguments.
        draft = 'plan({"zip": "CUT"})' if family.answer else call
        for name, thought in (("a thought", "Hm."), ("a drafted call", f"Maybe {draft}")):
            text = f"{thinking.open}\n{thought}\n{thinking.close}{gap}{answer}"
            yield case(name, text, thinks=True, content="billing", reasoning=thought)


def _call_as_written(template):
    source = template.source([USER, calling(("plan", {"zip": "CUT"}))], TOOLS, {}, for_reply=False)
    reply = source.rpartition(USER["content"])[2]
    opening = next(each for each in template.format.family.spellings if each in reply)
    # As text, it lacks the control token that ends a turn.
    return template.text(template.tokenizer.encode(reply[reply.index(opening) :])).strip("\n")


def _recorded(template, case):
    functions = [{"description": "d", **tool["function"]} for tool in case["tools"]]
    for function in functions:
        function.pop("strict", None)  # No grammar held these replies.
    tools = [{"type": "function", "function": function} for function in functions]
    thinks, is_cut = "reasoning" in case["tags"], "truncated" in case["tags"]
    return _case(template, case["id"], case["raw_output"], tools, thinks, is_cut)


def _plain(calls):
    functions = (call["function"] for call in calls)
    return tuple((each["name"], json.loads(each["arguments"])) for each in functions)


@asynccontextmanager
async def agent_of(server, folder):
    """Gives a function that makes a case's call as an agent does, through the runtime.

    That returns the prompt's ids as they were stored, and the message.
    """
    serving = server.serving

    async def ask_with(case):
        reply = await client.chat.completions.create(model="m", **case.request)
        [choice] = reply.model_dump()["choices"]
        got = choice["message"]
        calls = _plain(got["tool_calls"] or ())
        malformed = has_malformed_call(got)
        prompt = store.trajectory(live.id).turns[-1].prompt_token_ids
        parts = got["content"], got.get("reasoning"), calls, choice["finish_reason"], malformed
        return list(prompt), Message(*parts)

    with Store.open(folder / "calls") as store:
        async with Runtime(store) as runtime:
            runtime.set_upstream(
                serving.base_url, serving.api_key, serving.is_ours, serving.chat_format
            )
            slot, sampling = Slot("task", "train", 1, 0, 0), Sampling(max_tokens=9999)
            live = await runtime.open_rollout(slot, serving.policy, sampling)
            url = f"{runtime.url}/rollout/{live.wire_id}/v1"
            async with AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
                # The runtime may try the server's template first, which must use up no case.
                await client.chat.completions.create(
                    model="m", messages=[USER], tools=TOOLS, max_tokens=1
                )
                yield ask_with
