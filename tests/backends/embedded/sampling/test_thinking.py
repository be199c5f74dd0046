"""A thinking model with calls of its own, from the agent's request to the update."""

import json

import pytest

from rftkit.backends.serving.grammar import Grammars
from rftkit.config.prompts import recorded_options
from rftkit.errors import UsageError
from rftkit.records import Member
from rftkit.store import Store
from rftkit.training.run import run
from tests.backends.embedded.sampling.test_requests import embedded
from tests.support import shipping
from tests.support.real_templates import source_of
from tests.support.runtime import ADD, HELLO
from tests.support.tiny_models import END, save_model, tokenizer
from tests.support.training import config_for, varied

CALL = "<tool_call>\n<function=add>\n<parameter=a>\n%d\n</parameter>\n</function>\n</tool_call>"
THOUGHT = f"Not {CALL % 1} but two."
REPLY = [*tokenizer().encode(f"{THOUGHT}\n</think>\n\n{CALL % 2}"), END]


class Dictated:
    """A matcher that allows these tokens, one after the other."""

    def __init__(self, tokens):
        self._left = list(tokens)

    def compute_bitmask(self):
        return (1 << self._left[0]).to_bytes(self._left[0] // 8 + 1, "little")

    def consume_token(self, token):
        return token == self._left.pop(0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = source_of("qwen3_5_think").replace("<|im_end|>", "<|end|>")
    return save_model(
        tmp_path_factory.mktemp("thinker"), template=template, max_position_embeddings=4096
    )


async def test_thinking_reaches_each_api_goes_back_into_the_prompt_and_is_trained(
    model, tmp_path, monkeypatch
):
    async with embedded(model, tmp_path, tools="native") as h:
        with monkeypatch.context() as patch:
            patch.setattr(Grammars, "matcher", lambda *_: Dictated(REPLY))
            first = await h.turn(tools=[ADD], max_tokens=300)
            chat, live = h.answer.message, await h.open(policy=h.server.policy, max_tokens=300)
            base = f"/rollout/{live.wire_id}/v1"
            tool = {"name": "add", "input_schema": ADD["function"]["parameters"]}
            anthropic = await h.send(f"{base}/messages", {"messages": HELLO, "tools": [tool]})
            tool = {"type": "function", **ADD["function"]}
            responses = await h.send(f"{base}/responses", {"input": "Hi", "tools": [tool]})
        [call] = chat["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "2"}
        second = await h.turn([*HELLO, chat, result], tools=[ADD])
        update = await h.server.train([[Member([first, second], 1), Member([second], 0)]])

    assert (chat["reasoning_content"], chat["content"]) == (THOUGHT, None)
    assert json.loads(call["function"]["arguments"]) == {"a": 2}
    thought, use = anthropic.json["content"]
    assert (thought["thinking"], use["input"]) == (THOUGHT, {"a": 2})
    thought, use = responses.json["output"]
    assert (thought["content"][0]["text"], use["arguments"]) == (THOUGHT, '{"a": 2}')
    sampled = first.prompt_token_ids + REPLY
    assert second.prompt_token_ids[: len(sampled)] == sampled
    assert update.trained_tokens == len(REPLY) + 2


async def test_a_forced_call_waits_for_the_thought_and_trains_exactly(model, tmp_path):
    async with embedded(model, tmp_path, tools="native") as h:
        forced = {"tools": [ADD], "tool_choice": "required"}
        thinking = await h.turn(max_tokens=20, **forced)
        quiet = await h.turn(
            max_tokens=200, chat_template_kwargs={"enable_thinking": False}, **forced
        )
        update = await h.server.train([[Member([thinking], 0), Member([quiet], 1)]])
    assert thinking.reply["reasoning"] and thinking.finish_reason == "length"
    assert tokenizer().decode(quiet.token_ids).startswith("<tool_call>\n<function=add>\n")
    assert update.metrics["logprob_gap_max"] < 1e-3


async def test_a_run_records_its_format_and_keeps_it(model, tmp_path):
    async def go(steps, **options):
        tables = {"train": {"steps": steps, "group_size": 2}, "sampling": {"max_tokens": 2}}
        config = config_for(tmp_path, model=model, model_options=options, **tables)
        await run(
            config, tmp_path / "run", shipping.in_this_process(config, tmp_path / "run"), varied()
        )
        with Store.read(tmp_path / "run") as store:
            last = store.trajectory(list(store.rollouts())[-1].id).turns[0]
            return recorded_options(store).chat_format, "reasoning" in last.reply

    assert await go(1) == ("qwen-xml", True)
    with pytest.raises(UsageError, match=r"chat_format was 'auto' and is now 'hermes'"):
        await go(2, chat_format="hermes")
    with Store.open(tmp_path / "run") as store:
        await store.set_run(prompt_format=1)
    assert await go(2) == ("0.1.0", False)


def test_a_format_that_does_not_exist_is_refused(tmp_path):
    with pytest.raises(UsageError, match="one of auto, hermes, qwen-xml"):
        config_for(tmp_path, model_options={"chat_format": "qwen"})
