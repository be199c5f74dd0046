"""The exported template against the code that built training's prompts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rftkit.chat import hermes
from rftkit.chat.templates import chat_template_for
from rftkit.export.chat_template import training_template
from rftkit.runtime.options import RequestOptions
from tests.chat.test_formats import NATIVE, NO_SYSTEM, OTHER_CONVENTION, TOOLS
from tests.support.real_templates import ONE_OF_EACH_FAMILY, real, source_of, tokenizer_of
from tests.support.tiny_models import CHATML, tokenizer

PLAIN = RequestOptions(fix_roles=False)
REFUSES_SYSTEM = NO_SYSTEM.removesuffix(CHATML)
REWRITTEN = {
    "no tools": CHATML,
    "leading space": "\n  " + CHATML,
    "another convention": OTHER_CONVENTION,
    "no system role": NO_SYSTEM,
}

text = st.text('a é"\\\n<{%}', max_size=5)
content = text | st.lists(text.map(lambda part: {"type": "text", "text": part}), max_size=2)
arguments = st.dictionaries(text, text | st.integers() | st.none(), max_size=2)
call = st.builds(
    lambda given: {"type": "function", "function": {"name": "calc", "arguments": given}},
    arguments | st.sampled_from(['{"op": "add"}', '{"op": "ad', ""]),
)
message = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "tool"]), "content": content}
) | st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": content | st.none()},
    optional={"tool_calls": st.lists(call, max_size=2)},
)


def prompt(words, template, messages, tools):
    return words.apply_chat_template(
        messages, tools=tools, chat_template=template, add_generation_prompt=True
    )["input_ids"]


@pytest.mark.parametrize("own", REWRITTEN.values(), ids=REWRITTEN)
def test_any_conversation_gets_the_ids_of_training(own):
    words = tokenizer(own)
    template, training = training_template(words, True, PLAIN), chat_template_for(words)

    @settings(max_examples=60, deadline=None, derandomize=True)
    @given(st.booleans(), st.lists(message, max_size=5), st.sampled_from([None, TOOLS]))
    def agrees(has_system, later, tools):
        opening = [{"role": "system", "content": "Sum."}, {"role": "user", "content": "Hi"}]
        messages = [*opening[not has_system :], *later]
        assert prompt(words, template, messages, tools) == training.prompt(messages, tools)

    agrees()


def test_a_template_with_tools_but_no_system_role_keeps_its_tools():
    words = tokenizer(REFUSES_SYSTEM + NATIVE)
    messages = [{"role": "system", "content": "Sum."}, {"role": "user", "content": "Hi"}]
    ids = prompt(words, training_template(words, True, PLAIN), messages, TOOLS)
    assert ids == chat_template_for(words).prompt(messages, TOOLS)
    assert words.decode(ids).startswith("TOOLS")


def test_a_template_that_training_used_as_it_is_stays():
    for embedded in (True, False):
        assert training_template(tokenizer_of(source_of("gemma4")), embedded, PLAIN) is None


@pytest.mark.parametrize("embedded", [True, False])
@pytest.mark.parametrize("name", [*ONE_OF_EACH_FAMILY, "gemma3", "olmo3_think"])
def test_real_templates_get_a_developer_message_and_a_thought_as_in_training(name, embedded):
    trained = real(name)
    words, requests = trained.tokenizer, RequestOptions(chat_format=trained.format.name)
    template = training_template(words, embedded, requests)
    call = {"id": "call00001", "type": "function", "function": {"name": "calc", "arguments": {}}}
    later = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "Hm."},
        {"role": "tool", "content": "42", "tool_call_id": "call00001"},
    ]
    if name == "gptoss":  # Its own template, which is kept, has a name of its own for a thought.
        later[1]["thinking"] = "Hm."
    ids = prompt(words, template, [{"role": "developer", "content": "Sum."}, *later], TOOLS)
    assert ids == trained.prompt([{"role": "system", "content": "Sum."}, *later], TOOLS)


def test_a_conversation_with_an_image_goes_to_the_models_template_as_it_came():
    words = tokenizer_of(source_of("qwen3_5_think"))
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    template = training_template(words, True, RequestOptions())
    assert template and prompt(words, template, chat, None) == prompt(words, None, chat, None)


def test_before_another_server_tools_are_written_out_as_the_runtime_wrote_them():
    words, messages = tokenizer(CHATML), [{"role": "user", "content": "Hi"}]
    ids = prompt(words, training_template(words, False, PLAIN), messages, TOOLS)
    assert ids == prompt(words, None, hermes.tools_in_prompt(messages, TOOLS), None)
