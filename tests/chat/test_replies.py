"""The tokens of a reply to learn, under real chat templates."""

import json

import pytest

from rftkit.chat.formats import BadRequest
from rftkit.chat.replies import is_well_within, turn_tokens
from rftkit.chat.templates import chat_template_for
from rftkit.records import SupervisedTurn
from tests.support.real_templates import ONE_OF_EACH_FAMILY, real
from tests.support.runtime import ADD
from tests.support.tiny_models import END, tokenizer

# What each model's generation config lists, beside the tokenizer's own end.
ENDS = (
    *("<|im_end|>", "<|user|>", "<|observation|>", "<|eot_id|>", "<|eom_id|>", "<turn|>"),
    *("<|tool_response>", "<|call|>", "<|return|>", "<|eos|>"),
)
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1 + 2?"}]
FUNCTION = {"name": ADD["function"]["name"], "arguments": '{"a": 1}'}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "a" * 9, "type": "function", "function": FUNCTION}],
}
ANSWERED = [*ASKED, CALLING, {"role": "tool", "content": "3", "tool_call_id": "a" * 9}]


def written(template, messages, reply, **variables):
    """The reply as the server would read it, and the token that ends it."""
    vocabulary = template.tokenizer.get_vocab()
    ends = {vocabulary[name] for name in ENDS if name in vocabulary}
    turn = SupervisedTurn(messages, [ADD], variables, reply)
    prompt, tokens = turn_tokens(template, turn, ends)
    length = len(prompt) + len(tokens)
    assert is_well_within(template, turn, ends, 4 * length)
    assert not is_well_within(template, turn, ends, length)
    assert prompt == template.prompt(messages, [ADD], variables)
    assert [token in ends for token in tokens] == [False] * (len(tokens) - 1) + [True]
    read = template.parse(prompt, template.text(tokens[:-1]), [ADD])
    return read, template.tokenizer.decode(tokens[-1:])


@pytest.mark.parametrize("thought", [None, "Add them."])
@pytest.mark.parametrize("name", [*ONE_OF_EACH_FAMILY, "qwen2_5", "qwen3_5_nothink"])
def test_a_call_and_an_answer_read_back_in_every_family(name, thought):
    template, extra = real(name), {"reasoning": thought} if thought else {}
    call, _ = written(template, ASKED, CALLING | extra)
    assert [json.loads(each["function"]["arguments"]) for each in call.calls] == [{"a": 1}]
    answer, _ = written(template, ANSWERED, {"role": "assistant", "content": "It is 3.", **extra})
    assert (answer.content.strip(), answer.calls) == ("It is 3.", [])
    assert {call.reasoning, answer.reasoning} <= {thought, None, ""}


@pytest.mark.parametrize("thinks", [True, False])
def test_a_thought_is_learned_only_if_the_model_is_to_think(thinks):
    reply = {"role": "assistant", "content": "3", "reasoning": "Add them."}
    read, _ = written(real("qwen3"), ASKED, reply, enable_thinking=thinks)
    assert (read.content, read.reasoning) == ("3", "Add them." if thinks else None)


def test_a_turn_that_the_next_message_ends_gets_that_messages_token():
    template = real("glm4moe")
    assert written(template, ASKED, CALLING)[1] == "<|observation|>"
    assert written(template, ASKED, {"role": "assistant", "content": "3"})[1] == "<|user|>"


def test_a_reply_is_not_cut_at_an_end_token_in_its_text():
    turn = SupervisedTurn(ASKED, None, {}, {"role": "assistant", "content": "a<|end|>b"})
    with pytest.raises(BadRequest, match="ends the model's turn"):
        turn_tokens(chat_template_for(tokenizer()), turn, {END})
