"""Other trainers' data sets give the transcripts that OpenAI's form of them gives."""

import json

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import convert_to_messages, messages_to_dict

from tests.support.conversations import (
    ANSWER,
    ARGUMENTS,
    ASKED,
    CALLING,
    FUNCTION,
    MESSAGES,
    RESULT,
    SPEC,
    SYSTEM,
    TOOLS,
    meaning,
    read,
)

CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS})
PLAIN = {"messages": [ASKED, ANSWER]}


def turns(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


def typed(role, kind, value):
    return {"role": role, "content": [{"type": kind, "value": value}]}


SAME = {
    "sharegpt": {
        "conversations": turns(
            ("human", "Rain?"), ("function_call", CALL), ("observation", "wet"), ("gpt", "Yes.")
        ),
        "system": "Be brief.",
        "tools": json.dumps([SPEC]),
    },
    "hermes": {
        "conversations": turns(
            ("system", "Be brief."),
            ("human", "Rain?"),
            ("gpt", f"<tool_call>\n{CALL}\n</tool_call>"),
            ("tool", "<tool_response>\nwet\n</tool_response>"),
            ("gpt", "Yes."),
        ),
        "tools": TOOLS,
    },
    "function_call": {
        "messages": [
            *(SYSTEM, ASKED, {"role": "assistant", "function_call": FUNCTION}),
            *({"role": "function", "name": "weather", "content": "wet"}, ANSWER),
        ],
        "functions": [SPEC],
    },
    "typed parts": {
        "messages": [
            typed("system", "text", "Be brief."),
            typed("user", "text", "Rain?"),
            typed("assistant", "tool_call", CALL),
            typed("tool", "text", "wet"),
            typed("assistant", "text", "Yes."),
        ],
        "tools": json.dumps(TOOLS),
    },
    "capitals": {
        "Messages": [{"Role": "User", "Content": "Rain?"}, CALLING, RESULT, ANSWER],
        "System": "Be brief.",
        "Tools": TOOLS,
    },
    "prompt and completion": {"prompt": MESSAGES[:2], "completion": MESSAGES[2:], "tools": TOOLS},
    "items of Responses": {
        "messages": [
            *(SYSTEM, ASKED, {"type": "function_call", "call_id": "call_1", **FUNCTION}),
            *({"type": "function_call_output", "call_id": "call_1", "output": "wet"}, ANSWER),
        ],
        "tools": [{"type": "function", **SPEC}],
    },
    "dumpd": {"messages": dumpd(convert_to_messages(MESSAGES)), "tools": TOOLS},
    "dicts": {"messages": messages_to_dict(convert_to_messages(MESSAGES)), "tools": TOOLS},
}


@pytest.mark.parametrize("name", SAME)
def test_each_form_gives_the_same_transcript(tmp_path, name):
    [ours, theirs], warnings = read(
        tmp_path / "t.jsonl", {"messages": MESSAGES, "tools": TOOLS}, SAME[name]
    )
    assert (meaning(theirs), warnings) == (meaning(ours), [])
    assert theirs.replies == [2, 4]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Rain?", "completion": "Yes."},
        {"prompt": [ASKED], "completion": "Yes."},
        {"instruction": "Rain?", "input": "", "output": "Yes.", "history": []},
        {"prompt": "Rain?", "chosen": "Yes.", "rejected": "No."},
        {"chosen": [ASKED, ANSWER], "rejected": [ASKED, {**ANSWER, "content": "No."}]},
        {"conversation": [ASKED, ANSWER]},
        {"conversations": turns(("human", "Rain?"), ("gpt", "Yes."))},
        turns(("human", "Rain?"), ("gpt", "Yes.")),
        PLAIN | {"prompt": "Rain?", "response": "Yes.", "run_type": "x", "turns": 1},
    ],
)
def test_a_prompt_and_its_answer(tmp_path, row):
    [ours, theirs], _ = read(tmp_path / "t.jsonl", PLAIN, row)
    assert (theirs.id, theirs.messages) == (ours.id, ours.messages)


def test_a_file_may_hold_one_conversation_of_sharegpt(tmp_path):
    row = {"conversations": turns(("human", "Rain?"), ("gpt", "Yes."))}
    assert read(tmp_path / "t.json", row)[0][0].messages == [ASKED, ANSWER]


def test_replies_inside_a_prompt_are_history(tmp_path):
    row = {"prompt": [ASKED, ANSWER, ASKED], "completion": [ANSWER]}
    assert read(tmp_path / "t.jsonl", row)[0][0].replies == [3]


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        *((name, False, True) for name in ("loss", "train", "trainable", "Train")),
        *((name, 0.0, 1.0) for name in ("loss_mask", "loss_weight", "Weight")),
        ("train", "FALSE", "1"),
        ("masked", True, False),
    ],
)
def test_other_trainers_masks_are_honoured(tmp_path, name, off, on):
    messages = [ASKED, ANSWER | {name: off}, ASKED, ANSWER | {name: on}]
    shared = [
        {"from": each["role"], "value": each["content"], name: each.get(name)} for each in messages
    ]
    found, warnings = read(tmp_path / "t.jsonl", {"messages": messages}, {"conversations": shared})
    assert ([each.replies for each in found], warnings) == ([[3], [3]], [])


def test_a_row_may_have_a_mask_for_each_message(tmp_path):
    row = {"messages": [ASKED, ANSWER, ASKED, ANSWER], "loss_mask": [0, 1, 0, 0]}
    assert read(tmp_path / "t.jsonl", row)[0][0].replies == [1]


@pytest.mark.parametrize(
    ("fields", "reward"),
    [
        ({"label": False}, 0),
        ({"label": True}, 1),
        ({"kto_tag": 0}, 0),
        ({"Label": "FALSE", "reward": 5}, 0),
        ({"Reward": 0}, 0),
        ({"score": 0.25}, 0.25),
        ({"metadata": {"reward": -1}}, -1),
        ({"metadata": '{"reward": 0}'}, 0),
    ],
)
def test_labels_and_scores_are_rewards(tmp_path, fields, reward):
    rows = PLAIN | fields, {"prompt": "Rain?", "completion": "Yes."} | fields
    found, warnings = read(tmp_path / "t.jsonl", *rows)
    assert ([each.reward for each in found], warnings) == ([reward] * 2, [])


@pytest.mark.parametrize(
    "ended",
    [
        lambda ending: PLAIN | {"finish_reason": ending},
        lambda ending: {"messages": [ASKED, ANSWER | {"stop_reason": ending}]},
        lambda ending: {"prompt": "Rain?", "completion": "Yes.", "finish_reason": ending},
    ],
)
def test_a_row_that_says_it_was_cut_off_is_skipped(tmp_path, ended):
    found, [warning] = read(tmp_path / "t.jsonl", ended("stop"), ended("length"))
    assert len(found) == 1
    assert "line 2: skipped" in warning
    assert "whole" in warning


def test_a_field_that_is_not_read_is_named_once_with_a_count(tmp_path):
    for name in "ab":
        noted = {"messages": [ASKED, ANSWER | {"verdict": "bad"}], "label": 2, "empty": None}
        read(tmp_path / f"{name}.jsonl", noted, PLAIN | {"label": 0})
    found, [warning] = read(tmp_path)
    assert [each.reward for each in found] == [None] * 4
    assert warning.endswith("`label` (4), `messages.verdict` (2).")


def test_rows_with_one_fault_are_named_once_with_a_count(tmp_path):
    found, [warning] = read(tmp_path / "t.jsonl", PLAIN, *[{"messages": [ASKED]}] * 300)
    assert len(found) == 1
    assert "line 2: skipped, as it has no assistant reply" in warning
    assert "300 in all (also line 3; line 4; line 5; line 6; ...)" in warning


def test_a_split_reply_is_one(tmp_path):
    text = {"role": "assistant", "content": "I will look."}
    second = {**CALLING["tool_calls"][0], "id": "call_2"}
    whole = text | {"tool_calls": [*CALLING["tool_calls"], second]}
    split = [text, CALLING, {"role": "assistant", "tool_calls": [second]}]
    rows = [{"messages": [ASKED, *reply, RESULT], "tools": TOOLS} for reply in ([whole], split)]
    [ours, theirs], _ = read(tmp_path / "t.jsonl", *rows)
    assert theirs == ours

    masked = {"messages": [ASKED, text, CALLING | {"weight": 0}, RESULT, ANSWER], "tools": TOOLS}
    greeted = {"messages": [ASKED, text, ANSWER]}
    found, _ = read(tmp_path / "t.jsonl", masked, greeted)
    assert [each.replies for each in found] == [[3], [1, 2]]


ANALYSIS = "<|channel|>analysis<|message|>"
YES = {"type": "text", "text": "Yes."}


@pytest.mark.parametrize(
    "reply",
    [
        [{"content": "<think>\nHm.\n</think>\n\nYes."}],
        [{"content": "Hm.\n</think>\n\nYes."}],
        [{"content": "[THINK]Hm.[/THINK]Yes."}],
        [{"content": "Yes.", "thinking": "Hm."}],
        [{"content": "Yes.", "reasoning": "Hm."}],
        [{"content": "Yes.", "thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]}],
        [{"content": "Yes.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]}],
        [{"content": [{"type": "thinking", "thinking": "Hm."}, YES]}],
        [{"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, YES]}],
        [{"content": [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Yes."}]}],
        [{"content": [{"type": "reasoning", "reasoning": "Hm."}, YES]}],
        [{"reasoning_content": "Hm."}, {"content": "Yes."}],
        [{"content": [{"type": "reasoning_content", "reasoning_content": {"text": "Hm."}}, YES]}],
        [{"parts": [{"text": "Hm.", "thought": True}, YES]}],
        [{"content": "Hm.", "channel": "analysis"}, {"content": "Yes.", "channel": "final"}],
        [{"content": f"{ANALYSIS}Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes."}],
    ],
)
def test_a_thought_is_the_same_however_it_is_written(tmp_path, reply):
    def row(*replies):
        replies = [{"role": "assistant", **each} for each in replies]
        return {"messages": [ASKED, CALLING, RESULT, *replies], "tools": TOOLS}

    [ours, theirs], warnings = read(
        tmp_path / "t.jsonl", row({"content": "Yes.", "reasoning_content": "Hm."}), row(*reply)
    )
    assert (theirs, warnings) == (ours, [])


def test_a_reply_that_only_speaks_of_thoughts_keeps_its_text(tmp_path):
    reply = {"role": "assistant", "content": "Put it between <think> and\n</think>, please."}
    assert read(tmp_path / "t.jsonl", {"messages": [ASKED, reply]})[0][0].messages[1] == reply


@pytest.mark.parametrize(
    "marks",
    [
        {"content": [{"type": "text", "text": "No.", "train": False}, YES]},
        {"content": [{"type": "text", "value": "No.", "weight": 0}]},
        {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]},
        {"label": False},
    ],
)
def test_a_reply_that_is_partly_masked_or_marked_bad_is_history(tmp_path, marks):
    row = {"messages": [ASKED, ANSWER | marks, ASKED, ANSWER]}
    [found], warnings = read(tmp_path / "t.jsonl", row)
    assert (found.replies, warnings) == ([3], [])


EARLIER = [ASKED, {**ANSWER, "content": "No."}, ASKED]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": EARLIER, "chosen": ANSWER},
        {"conversation": EARLIER, "chosen": "Yes."},
        {"conversations": turns(*((m["role"], m["content"]) for m in EARLIER)), "chosen": "Yes."},
        {"prompt": EARLIER, "completion": "Never.", "chosen": "Yes."},
        {"chosen_messages": [*EARLIER, ANSWER]},
        {"input": {"messages": EARLIER}, "preferred_output": [ANSWER]},
        {"question": "Rain?", "history": EARLIER[:2], "response": "Yes."},
    ],
)
def test_only_the_answer_is_learned_and_not_the_replies_that_lead_to_it(tmp_path, row):
    [found], _ = read(tmp_path / "t.jsonl", row)
    assert (found.messages[1]["content"], found.messages[3]) == ("No.", ANSWER)
    assert found.replies == [3]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Rain?", "context": "Wet."},
        {"prompt": "Rain?", "input": "Wet."},
        {"prompt": "Rain?\nWet.", "input": "Wet."},
    ],
)
def test_the_text_that_a_prompt_is_about_is_in_it_once(tmp_path, row):
    [found], _ = read(tmp_path / "t.jsonl", row | {"response": "Yes."})
    assert found.messages[0]["content"] == "Rain?\nWet."


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (PLAIN | {"images": ["cloud.jpg"]}, "it has `images`"),
        (PLAIN | {"masked": True}, "no assistant reply to learn"),
        ({"query": "Rain?", "response": "Yes.", "history": ["Hi"]}, "`history` holds neither"),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_skipped(tmp_path, row, reason):
    [_], [warning] = read(tmp_path / "t.jsonl", row, PLAIN | {"images": [], "masked": False})
    assert "line 1: skipped" in warning
    assert reason in warning


def test_a_call_in_sharegpt_may_follow_a_thought(tmp_path):
    spellings = [("function_call", CALL), ("assistant", f"<tool_call>\n{CALL}\n</tool_call>")]
    rows = [
        {"conversations": turns(("human", "Rain?"), (role, f"<think>Hm.</think>\n{text}"))}
        for role, text in spellings
    ]
    rows.append({"messages": [ASKED, CALLING | {"reasoning_content": "Hm."}]})
    found, _ = read(tmp_path / "t.jsonl", *(row | {"tools": TOOLS} for row in rows))
    assert list(map(meaning, found)) == [meaning(found[-1])] * 3


def test_every_part_of_a_thought_is_kept(tmp_path):
    parts = [{"type": "reasoning", "text": text} for text in ("Hm.", "Wet.")]
    row = {"messages": [ASKED, ANSWER | {"content": [*parts, YES]}]}
    assert read(tmp_path / "t.jsonl", row)[0][0].messages[1]["reasoning_content"] == "Hm.\nWet."
