"""Grammars in each family's own syntax, and how they wait for thinking."""

import json
import random
from typing import Literal

import jsonschema
import pydantic
import pytest

from rftkit.backends.serving.grammar import Grammars
from rftkit.chat.formats import BadRequest
from tests.chat.test_families import DRAFT, HARMONY, USER, calling
from tests.runtime.test_model_server import wanting
from tests.support.real_templates import ONE_OF_EACH_FAMILY, real


class Stop(pydantic.BaseModel, extra="forbid"):
    nights: int = pydantic.Field(ge=1, le=9)


class Trip(pydantic.BaseModel, extra="forbid"):
    code: str = pydantic.Field(max_length=3)
    days: int = pydantic.Field(ge=0, le=99)
    first: Stop | None = None
    kinds: list[Literal["rail", "7"]] = []
    mode: Literal["rail", "7"]


SCHEMA = Trip.model_json_schema()
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}
    for name, parameters in [("plan", SCHEMA), ("plan_nothing", {"additionalProperties": False})]
]
STRICT = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
ANSWER = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
ANSWER["additionalProperties"] = False
GOOD = {"code": "é", "days": 3, "mode": "7"}


class Model:
    def __init__(self, name, thinks=False):
        self.template = real(name)
        self.words = words = self.template.tokenizer
        self.grammars = Grammars(self.template, len(words), frozenset([words.eos_token_id]))
        self.prompt = self.template.prompt([USER], None, {"enable_thinking": thinks})

    def allows(self, text, **request):
        matcher = self.grammars.matcher(request, self.prompt)

        def takes(token):
            mask = matcher.compute_bitmask()
            return (not mask or mask[token // 8] >> token % 8 & 1) and matcher.consume_token(token)

        return all(map(takes, [*self.words.encode(text), self.words.eos_token_id]))

    def babble(self, seed, **request):
        """A reply of any tokens that the grammar allows, with a liking for control tokens."""
        matcher, draw, tokens = self.grammars.matcher(request, self.prompt), random.Random(seed), []
        while self.words.eos_token_id not in tokens:
            mask = matcher.compute_bitmask()
            allowed = [n for n in range(len(self.words)) if mask[n // 8] >> n % 8 & 1]
            if thinking := self.template.format.thinking:
                text = self.template.text(tokens)
                if thinking.open in text and thinking.close not in text:
                    for token in self.words.encode(f" Hm. {thinking.close}"):
                        assert matcher.consume_token(token)
                        tokens.append(token)
                    continue
            tokens.append(draw.choice(allowed))
            assert matcher.consume_token(tokens[-1])
        return self.template.parse(self.prompt, self.template.text(tokens[:-1]), TOOLS)

    def written(self, arguments):
        """A call as the template itself writes it."""
        family = self.template.format.family
        messages, _ = self.template.format.template_inputs([USER, calling(("plan", arguments))], [])
        text = self.template.text(self.words.apply_chat_template(messages)["input_ids"]).rstrip()
        return text[max(map(text.rfind, family.spellings)) :]


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_whatever_the_grammar_allows_parses_and_fits_the_schema(name):
    model, kinds = Model(name), set()
    either = {"tools": TOOLS, "response_format": wanting(ANSWER), "parallel_tool_calls": False}
    for seed in range(12):
        reply = model.babble(
            seed, **either if seed % 2 else {"tools": TOOLS, "tool_choice": "required"}
        )
        if reply.calls:
            [function] = (call["function"] for call in reply.calls)
            [tool] = (each for each in TOOLS if each["function"]["name"] == function["name"])
            jsonschema.validate(json.loads(function["arguments"]), tool["function"]["parameters"])
            assert reply.content is None
        else:
            assert seed % 2
            jsonschema.validate(json.loads(reply.content), ANSWER)
        kinds.add(function["name"] if reply.calls else "answer")
    assert kinds == {"plan", "plan_nothing", "answer"}


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_the_models_own_way_of_writing_a_call_is_allowed_and_a_wrong_call_is_not(name):
    model = Model(name)
    for request in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}):
        for change in ({}, {"first": {"nights": 2}, "kinds": ["rail", "7"]}):
            assert model.allows(model.written(dict(sorted((GOOD | change).items()))), **request)
        for wrong in ({"days": 100}, {"mode": "air"}, {"code": "long"}, {"other": 1}):
            assert not model.allows(model.written(GOOD | wrong), **request)
    assert model.allows('No call, but {"name": "x"}.', tools=STRICT)
    assert model.allows(model.written({"any": "thing", "n": 1}), tools=[TOOLS[0], STRICT[1]])


@pytest.mark.parametrize(
    ("name", "text", "allowed"),
    [
        ("qwen3_5_think", f'Maybe {DRAFT}\n</think>\n\n{{"ok": true}}', True),
        ("qwen3_5_think", '{"ok": true}', False),
        ("qwen3_5_think", "Hm.\n</think>\n\nYes.", False),
        ("qwen3", '<think>\nHm.\n</think>\n\n{"ok": true}', True),
        ("qwen3", '{"ok": true}', True),
        ("qwen3", "<think>\nHm.", False),
        ("olmo3_think", 'Hm.</think>{"ok": true}', True),
        ("gptoss", HARMONY + '{"ok": true}', True),
        ("gptoss", HARMONY + "Yes.", False),
    ],
)
def test_a_schema_begins_after_the_thought(name, text, allowed):
    assert Model(name, thinks=True).allows(text, response_format=wanting(ANSWER)) == allowed


def test_a_strict_tool_does_not_bind_a_draft():
    model = Model("qwen3", thinks=True)
    assert model.allows(f"<think>{DRAFT}</think>{model.written(GOOD)}", tools=STRICT)
    assert not model.allows(f"<think>Hm.</think>{DRAFT}", tools=STRICT)
    assert not model.allows(DRAFT, tools=STRICT)


def test_what_unescaped_text_cannot_be_held_to_is_reported():
    properties = {"id": {"type": "string", "pattern": "^a+$"}}
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    model, dropped = Model("qwen3_coder"), set()
    model.grammars.matcher({"tools": tools, "tool_choice": "required"}, [], dropped)
    assert dropped == {"pattern"}


def test_a_prefilled_reply_cannot_be_held_to_a_schema():
    with pytest.raises(BadRequest, match="prefilled"):
        Model("qwen3").allows("", response_format=wanting(ANSWER), continue_final_message=True)
