"""Transcripts from a rollout's calls, a run's folder and its exports."""

import pytest
from typer.testing import CliRunner

from rftkit import rft_handler
from rftkit.cli.app import app
from rftkit.transcripts import read_transcripts
from rftkit.transcripts.rollouts import from_calls
from tests.support.training import ask, run_with


def user(text):
    return {"role": "user", "content": text}


def said(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(messages, reply, finish_reason="stop", **fields):
    response = {"choices": [{"message": reply, "finish_reason": finish_reason}]}
    return {"messages": messages, **fields}, response


def learned(*calls):
    found = from_calls("r", calls, 1.0)
    return [[each.messages[at]["content"] for at in each.replies] for each in found]


def test_calls_that_extend_one_another_are_one_transcript_less_its_worked_example():
    start = [user("example"), said("worked"), user("a")]
    assert learned(call(start, said("1")), call([*start, said("1"), user("b")], said("2"))) == [
        ["1", "2"]
    ]


@pytest.mark.parametrize(
    ("history", "fields"),
    [
        ([user("a summary"), said("1", reasoning="t")], {}),
        ([user("a"), said("1")], {}),  # the agent dropped the thought
        ([user("a"), said("1", reasoning="t")], {"chat_template_kwargs": {"x": 1}}),
    ],
)
def test_a_call_that_had_another_prompt_begins_another(history, fields):
    first = call([user("a")], said("1", reasoning="t"))
    assert learned(first, call([*history, user("b")], said("2"), **fields)) == [["1"], ["2"]]


def test_a_reply_that_was_cut_off_is_not_learned_and_a_prefill_is_part_of_its_reply():
    cut = call([user("a")], said("1"), "length")
    prefilled = call([user("b"), said("{")], said("}"), continue_final_message=True)
    assert learned(cut, prefilled) == [["{}"]]


async def test_a_run_and_its_exports_give_the_rollouts_that_did_not_fail(tmp_path, backend):
    @rft_handler
    async def agent(payload):
        await ask(payload["prompt"])
        return {"reward": {"good": 0.5}[payload["prompt"]]}

    await run_with(tmp_path, backend, agent, "good", "crashes")
    warnings = []
    found = list(read_transcripts(str(tmp_path / "run"), warnings.append))
    assert [(each.messages[0]["content"], each.reward) for each in found] == [("good", 0.5)] * 4
    for kind in ("jsonl", "parquet"):
        file = str(tmp_path / f"export.{kind}")
        done = CliRunner().invoke(
            app, ["export", str(tmp_path / "run"), "--format", kind, "-o", file]
        )
        assert done.exit_code == 0, done.output
        assert list(read_transcripts(file, warnings.append)) == found
    assert not warnings
