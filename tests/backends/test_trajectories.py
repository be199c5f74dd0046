"""Whatever an agent does to its history, ART trains each sampled token once, under its prompt."""

import random

import pytest
from art.preprocessing.tokenize import tokenize_trajectory_groups

from rftkit.backends.embedded.learning.trained_sequences import from_art, from_turns
from rftkit.backends.serving.grammar import Grammars
from rftkit.backends.trajectories import to_art
from rftkit.chat.templates import chat_template_for
from rftkit.records import Member, Turn
from tests.support.tiny_models import END, tokenizer

# ART must get by on the recorded ids alone.
WORDS = tokenizer("{{ raise_exception('the template was used') }}")
A, B, AB = WORDS.convert_tokens_to_ids(["a", "b", "ab"])


def ids(text):
    return WORDS.encode(text, add_special_tokens=False)


def turn(prompt, sampled, finish_reason="stop", **request):
    message = {"role": "assistant", "content": None, "tool_calls": []}
    response = {"id": f"id-{len(prompt)}-{sampled}", "choices": [{"message": message}]}
    response["choices"][0]["finish_reason"] = finish_reason
    request = {"model": "policy@0", "messages": [message], **request}
    logprobs = [-token / 100 - 0.5 for token in sampled]
    return Turn(request, response, prompt, sampled, logprobs, 0, 1e9, 1e9)


def sequences(turns):
    """What ART trains of the rollout, beside another that keeps its group from being flat."""
    group = to_art([Member(turns, 1.0), Member([turn(ids("other"), [END])], 0.0)])
    results = tokenize_trajectory_groups(WORDS, [group], False, True)
    return [result for result in results if result.advantage > 0]


def assert_exact(turns, count=None):
    results = sequences(turns)
    trained = [
        (result.token_ids[: position + 1], result.logprobs[position])
        for result in results
        for position, is_trained in enumerate(result.assistant_mask)
        if is_trained
    ]
    sampled = [
        (turn.prompt_token_ids + turn.token_ids[: offset + 1], logprob)
        for turn in turns
        for offset, logprob in enumerate(turn.logprobs)
    ]
    assert sorted(trained) == sorted(sampled)
    # However many sequences it became, the rollout weighs as much as any other in its group.
    assert sum(r.weight * sum(r.assistant_mask) for r in results) == pytest.approx(1, abs=1e-5)
    assert all(result.advantage == pytest.approx(1, abs=1e-4) for result in results)
    assert count in (None, len(results))
    assert_read_directly_as_art_reads_it(turns)


def assert_read_directly_as_art_reads_it(turns):
    def tokens(sequences):
        return sorted(
            (each.tokens[: position + 1], logprob, drawn, round(each.advantage, 9), each.weight)
            for each in sequences
            for (position, drawn), logprob in zip(
                each.drawn_from.items(), each.logprobs, strict=True
            )
        )

    group = [Member(turns, 1.0), *(Member([turn([n], [END])], n / 2) for n in (0, 1))]
    grammars = Grammars(chat_template_for(WORDS), len(WORDS), frozenset([END]))
    assert tokens(from_turns(group, grammars)) == tokens(from_art(to_art(group), WORDS, grammars))


def test_a_stop_text_splits_no_sequence():
    first = turn(ids("Q"), ids("call<|end|>"), stop=["STOP"])
    first.response["choices"][0]["stop_reason"] = None
    assert_exact([first, turn(ids("Qcall<|end|>result"), ids("done<|end|>"))], count=1)

    # ART needs an ending, so only the embedded backend goes on after one that has fired.
    turns = [turn(ids("Q"), ids("STOP"), stop=["STOP"]), turn(ids("QSTOP!"), [END], stop=["STOP"])]
    assert_exact(turns, count=2)
    group = [Member(turns, 1.0), Member(turns, 0.0)]
    assert (
        len(
            list(
                from_turns(group, Grammars(chat_template_for(WORDS), len(WORDS), frozenset([END])))
            )
        )
        == 2
    )


def test_turns_that_continue_one_another_are_one_sequence():
    first = turn(ids("Q"), ids("call<|end|>"), "tool_calls")
    assert_exact([first, turn(ids("Qcall<|end|>result"), ids("done<|end|>"))], count=1)


def test_a_tool_call_resent_with_other_spacing():
    first = turn(ids("Q"), ids('{"b":1,"c":2}<|end|>'), "tool_calls")
    assert_exact([first, turn(ids('Q{"c": 2, "b": 1}<|end|>3'), ids("ok<|end|>"))], count=2)


def test_a_word_sampled_as_an_unusual_token_pair():
    second_prompt = ids("Qab<|end|>more")
    assert AB in second_prompt
    assert_exact([turn(ids("Q"), [A, B, END]), turn(second_prompt, ids("ok<|end|>"))], count=2)


def test_a_template_that_strips_earlier_thinking():
    first = turn(ids("Q"), ids("<think>hm</think>yes<|end|>"))
    assert_exact([first, turn(ids("Qyes<|end|>sure?"), ids("<think>so</think>no<|end|>"))], count=2)


def test_a_trimmed_reply_a_summary_and_a_sub_agent():
    turns = [
        turn(ids("Q"), ids("one<|end|>")),
        turn(ids("sub-agent"), ids("found<|end|>")),
        turn(ids("Qone<|end|>found"), ids("two, at length<|end|>")),
        turn(ids("Qone<|end|>foundtwo<|end|>go"), ids("three<|end|>")),
        turn(ids("summary"), ids("four<|end|>")),
    ]
    assert_exact(turns, count=4)


@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_endings_and_rewrites(seed):
    rng, turns = random.Random(seed), []
    for index in range(rng.randint(1, 6)):
        earlier = rng.choice([[], *(t.prompt_token_ids + t.token_ids for t in turns[-2:])])
        kept = earlier[: rng.choice([None, None, -1, -3])]
        # The first sampled token differs from turn to turn: ART trains a repeated one only once.
        sampled = [100 + index, *rng.choices([A, B, AB], k=rng.randint(0, 3))]
        prompt = kept + rng.choices([A, B, AB, END], k=rng.randint(0 if kept else 1, 3))
        tools = [{"type": "function", "function": {"name": "f"}}]
        request = rng.choice([{}, {}, {"tools": tools}, {"temperature": 0.5}])
        turns.append(
            rng.choice(
                [
                    turn(prompt, [*sampled, END], **request),
                    turn(prompt, [*sampled, END], "tool_calls", **request),
                    turn(prompt, sampled, "length", **request),
                    turn(prompt, sampled, stop=["b"], **request),
                ]
            )
        )
    assert_exact(turns)
