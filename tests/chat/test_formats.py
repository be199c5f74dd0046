"""Which format a model gets and the prompts that it gives, alone and in the embedded server."""

import asyncio
import json

import jsonschema
import pytest

from rftkit.chat.templates import chat_template_for
from rftkit.records import Member
from tests.support.backends import reply_of, served
from tests.support.tiny_models import CHATML, tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"op": {"enum": ["add", "sub"]}},
    "required": ["op"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Sums.", "parameters": SCHEMA}}
    for name in ("calc", "other")
]
NATIVE = (
    "{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{% for m in messages %}"
    "[{{ m.role + ']' + m.content }}{% for c in m.tool_calls or [] %}"
    "{{ '<tool_call>\n' }}{{ c.function | tojson }}{{ '\n</tool_call>' }}{% endfor %}{% endfor %}"
)
OTHER_CONVENTION = NATIVE.replace("tool_call>", "python_tag>")
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML


def history(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "calc", "arguments": arguments}}
    return [
        {"role": "user", "content": [{"type": "text", "text": "Add."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "42"},
    ]


@pytest.mark.parametrize("template", [CHATML, NATIVE, OTHER_CONVENTION, NO_SYSTEM])
@pytest.mark.parametrize("arguments", ['{"op": "add"}', '{"op": "ad'])
def test_the_model_sees_tools_calls_and_results_under_any_template(template, arguments):
    words = tokenizer(template)
    text = words.decode(chat_template_for(words).prompt(history(arguments), TOOLS))
    for part in ("Sums.", "Add.", f'<tool_call>\n{{"name": "calc", "arguments": {arguments}', "42"):
        assert part in text
    assert text.startswith("TOOLS") == (template == NATIVE)


@pytest.mark.parametrize("template", [NATIVE, CHATML, OTHER_CONVENTION])
def test_a_format_is_chosen_by_what_the_template_does(template):
    assert chat_template_for(tokenizer(template)).format.in_prompt == (template != NATIVE)


CALL = '<tool_call>\n{"name": "calc", "arguments": {"op": "add"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (NATIVE, f"[user]Add.[assistant]{CALL}[tool]42"),
        (
            OTHER_CONVENTION,
            f"[user]Add.[assistant]{CALL}[user]<tool_response>\n42\n</tool_response>",
        ),
    ],
)
def test_the_prompts_that_adapters_are_trained_on(template, prompt):
    words = tokenizer(template)
    assert words.decode(chat_template_for(words).prompt(history('{"op":"add"}'), None)) == prompt


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"calc", "other"}),
        ({"type": "function", "function": {"name": "calc"}}, {"calc"}),
    ],
)
async def test_a_forced_call_is_valid_and_its_forced_tokens_teach_nothing(
    llama, tmp_path, choice, names
):
    async with served(llama, tmp_path) as server:
        options = {"tools": TOOLS, "tool_choice": choice, "max_tokens": 200}
        turns = await asyncio.gather(*(server.turn("Go", key=str(n), **options) for n in range(16)))
        update = await server.train([[Member([turn], n % 2) for n, turn in enumerate(turns)]])

    for turn in turns:
        (call,) = reply_of(turn)["tool_calls"]
        assert call["function"]["name"] in names
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
        assert reply_of(turn)["content"] is None
        assert turn.response["choices"][0]["finish_reason"] == "tool_calls"
        # Only the name and the operation were the model's to choose.
        assert 1 <= sum(logprob != 0 for logprob in turn.logprobs) <= 2
    # The learner also finds probability 1 for the rest, where the gradient is zero.
    assert update.metrics["logprob_gap_max"] < 1e-3


async def test_schemas_stop_texts_and_the_window(llama, tmp_path):
    async with served(llama, tmp_path, max_context=64) as server:
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
        whole = await server.turn("Go", response_format=wanted, max_tokens=30)
        jsonschema.validate(json.loads(reply_of(whole)["content"]), SCHEMA)

        stopped = await server.turn("Go", response_format=wanted, max_tokens=30, stop='p":')
        assert (reply_of(stopped)["content"], len(stopped.token_ids)) == ('{"o', 6)

        squeezed = await server.turn("x" * 42, response_format=wanted, max_tokens=500)
        assert len(squeezed.prompt_token_ids + squeezed.token_ids) == 64
        assert squeezed.response["choices"][0]["finish_reason"] == "length"

        impossible = {"type": "json_schema", "json_schema": {"schema": {"type": "nonsense"}}}
        for change, status, message in [
            ({"messages": [{"role": "user", "content": "x" * 64}]}, 400, "maximum context length"),
            ({"response_format": impossible}, 400, "cannot be enforced"),
            ({"tool_choice": "required"}, 400, "not in tools"),
            ({"messages": [{"content": "x"}]}, 400, "malformed"),
            ({"n": 2}, 400, "\nn\n  Input should be 1"),
            ({"model": "policy@7"}, 404, "does not exist"),
        ]:
            got, reply = await server.post(whole.request | change)
            assert got == status
            assert message in reply["error"]["message"]
        assert (await server.post(whole.request, {"Authorization": "Bearer x"}))[0] == 401
