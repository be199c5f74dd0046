"""Requests through the real runtime to the embedded backend."""

import asyncio
import enum
import json
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import jsonschema
import pydantic
import pytest

from rftkit.backends.serving.grammar import Grammars
from rftkit.chat.templates import chat_template_for
from rftkit.export.chat_template import training_template
from rftkit.records import Member
from rftkit.runtime.options import RequestOptions
from tests.chat.test_formats import SCHEMA, TOOLS
from tests.runtime.test_model_server import ORDERS, conversation, wanting
from tests.support.backends import served
from tests.support.runtime import HELLO, running
from tests.support.strict_templates import TEMPLATES, THINKING
from tests.support.tiny_models import END, save_model, tokenizer

STRICT = [{**TOOLS[0], "function": {**TOOLS[0]["function"], "strict": True}}, TOOLS[1]]
ODD = {"function": {"name": "odd", "strict": True, "parameters": {"type": "nonsense"}}}


@asynccontextmanager
async def embedded(model, folder, **options):
    """A harness whose `turn` makes one call in a rollout of its own."""
    async with served(model, folder / "weights") as server, running(folder / "run", **options) as h:
        serving = server.serving
        h.runtime.set_upstream(serving.base_url, serving.api_key, serving.is_ours)

        async def turn(messages=HELLO, max_tokens=1, **fields):
            live = await h.open(policy=server.policy, max_tokens=max_tokens)
            h.answer = await h.chat(live, messages, **fields)
            assert h.answer.status == 200, h.answer.text
            return h.turns(live)[0]

        h.turn, h.server = turn, server
        yield h


async def test_tools_beside_a_schema_give_a_call_or_the_json_and_train_exactly(llama, tmp_path):
    async with embedded(llama, tmp_path) as h:
        fields = {"tools": TOOLS, "response_format": wanting(SCHEMA), "parallel_tool_calls": False}
        turns = await asyncio.gather(*(h.turn(max_tokens=200, **fields) for _ in range(48)))
        update = await h.server.train([[Member([turn], n % 2) for n, turn in enumerate(turns)]])

    calls = [turn.reply.get("tool_calls") for turn in turns]
    assert any(calls) and not all(calls)
    for turn, made in zip(turns, calls, strict=True):
        text = made[0]["function"]["arguments"] if made else turn.reply["content"]
        jsonschema.validate(json.loads(text), SCHEMA)
    assert update.metrics["logprob_gap_max"] < 1e-3


def written(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


GOOD = written("calc", '{"op": "add"}')


@pytest.mark.parametrize("tags_are_tokens", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "allowed"),
    [
        ({"tools": STRICT}, "<|start|> No call at all.", True),
        ({"tools": STRICT}, f"Let me see. {GOOD}\n{GOOD} Done.", True),
        ({"tools": STRICT}, written("other", '{"any": 1}'), True),
        ({"tools": STRICT}, GOOD + written("calc", '{"op": "mul"}'), False),
        ({"tools": STRICT}, written("unknown", "{}"), False),
        ({"tools": [*STRICT, ODD]}, written("odd", '{"any": 1}'), True),
        ({"tools": [*STRICT, ODD]}, written("calc", '{"op": "mul"}'), False),
        ({"tools": TOOLS, "response_format": wanting(SCHEMA)}, f"{GOOD}\n{GOOD}", True),
        ({"tools": TOOLS, "response_format": wanting(SCHEMA)}, "Let me see.", False),
        ({"tools": TOOLS, "response_format": wanting(SCHEMA), "tool_choice": "none"}, GOOD, False),
    ],
)
def test_what_a_grammar_allows(fields, text, allowed, tags_are_tokens):
    words = tokenizer()
    words.add_tokens(["<tool_call>", "</tool_call>"] * tags_are_tokens)
    matcher = Grammars(chat_template_for(words), len(words), frozenset([END])).matcher(fields, [])

    def takes(token):
        mask = matcher.compute_bitmask()
        return (not mask or mask[token // 8] >> token % 8 & 1) and matcher.consume_token(token)

    assert all(map(takes, [*words.encode(text, add_special_tokens=False), END])) == allowed


async def test_a_turn_from_before_strict_was_enforced_still_trains(llama, tmp_path):
    words = tokenizer()
    async with embedded(llama, tmp_path) as h:
        turn = await h.turn(tools=STRICT)
        ids = words.encode(written("calc", "[]"), add_special_tokens=False)
        old = replace(turn, token_ids=ids, logprobs=[-5.0] * len(ids))
        update = await h.server.train([[Member([turn], 0), Member([old], 1)]])
    assert update.trained_tokens == len(turn.token_ids) + len(ids)
    assert abs(update.metrics["loss"]) < 1e3


class Size(str, enum.Enum):
    SMALL = "s"


class Order(pydantic.BaseModel, extra="forbid"):
    id: pydantic.UUID4
    stock: dict[Size, bool]
    tags: set[Size] = pydantic.Field(max_length=1)
    file: Path
    data: bytes
    format: bool


@pytest.mark.parametrize("as_tool", [False, True])
async def test_a_pydantic_schema_is_enforced_as_far_as_it_can_be(llama, tmp_path, caplog, as_tool):
    schema = Order.model_json_schema()
    for name in ("file", "data"):
        schema["properties"][name]["maxLength"] = 3  # or a random model would never close it
    tool = {"type": "function", "function": {"name": "order", "parameters": schema}}
    forced = {"tools": [tool], "tool_choice": "required"}
    async with embedded(llama, tmp_path, tools="native") as h:
        fields = forced if as_tool else {"response_format": wanting(schema)}
        replies = [(await h.turn(max_tokens=400, **fields)).reply for _ in range(3)]

    for reply in replies:
        text = reply["tool_calls"][0]["function"]["arguments"] if as_tool else reply["content"]
        assert Order.model_validate_json(text).id.version == 4
    (warning,) = (each for each in caplog.messages if "schema" in each)
    assert "`format: binary`, `format: path`, `uniqueItems`." in warning


async def test_template_variables_reach_the_prompt_and_the_export(tmp_path):
    variables, words = {"enable_thinking": False, "note": 'a "b" \U0001f600'}, tokenizer(THINKING)
    model = save_model(tmp_path / "model", template=THINKING)
    async with embedded(model, tmp_path, requests=RequestOptions(variables)) as h:
        default = await h.turn()
        own = await h.turn(chat_template_kwargs={"enable_thinking": True})

    assert [words.decode(t.prompt_token_ids).endswith("<quiet>") for t in (default, own)] == [1, 0]
    words.chat_template = training_template(words, True, RequestOptions(variables))
    for turn, given in ((default, {}), (own, {"enable_thinking": True})):
        ids = words.apply_chat_template(HELLO, add_generation_prompt=True, **given)["input_ids"]
        assert ids == turn.prompt_token_ids


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
async def test_messages_are_joined_as_the_export_joins_them(tmp_path, template):
    words = tokenizer(template)
    words.chat_template = training_template(words, True, RequestOptions())
    model = save_model(tmp_path / "model", template=template)
    async with embedded(model, tmp_path, tools="native") as h:
        for order in ORDERS:
            ids = (await h.turn(messages := conversation(order))).prompt_token_ids
            assert all(f"text {n}" in words.decode(ids) for n in range(len(order.split())))
            assert (
                words.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] == ids
            )


async def test_logprobs_and_stop_texts_are_told_as_a_provider_would(llama, tmp_path):
    async with embedded(llama, tmp_path) as h:
        await h.turn(max_tokens=30, response_format=wanting(SCHEMA), stop="op", logprobs=True)
        (choice,) = h.answer.json["choices"]
        refused = await h.chat(await h.open(policy=h.server.policy), logprobs=True, top_logprobs=2)
    assert [each["token"] for each in choice["logprobs"]["content"]] == list('{"op')
    assert choice["stop_reason"] == "op"
    assert refused.status == 400 and "`top_logprobs`" in refused.text


async def test_a_prefilled_reply_is_continued_and_only_the_rest_is_trained(llama, tmp_path):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Well,"}]}
    async with embedded(llama, tmp_path, tools="native") as h:
        live = await h.open(policy=h.server.policy, max_tokens=5)
        path = f"/rollout/{live.wire_id}/v1/messages"
        counted = await h.send(f"{path}/count_tokens", body)
        for _ in range(2):
            await h.send(path, body)
        turns = h.turns(live)
        update = await h.server.train([[Member([turn], n) for n, turn in enumerate(turns)]])
    assert tokenizer().decode(turns[0].prompt_token_ids).endswith("<|start|>assistant\nWell,")
    assert counted.json["input_tokens"] == len(turns[0].prompt_token_ids)
    assert update.trained_tokens == sum(len(turn.token_ids) for turn in turns)
    assert update.metrics["logprob_gap_max"] < 1e-3
