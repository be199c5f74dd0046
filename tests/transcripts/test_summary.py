"""`rftkit transcripts summary` on any source, and choosing one of its groups."""

import json

import pytest

from rftkit import capture_for_model_call, rft_handler
from rftkit.errors import UsageError
from tests.support.capturing import captured, flush
from tests.support.conversations import ANSWER, ASKED, command, write

__all__ = ["captured"]


def logged(prompt, model="big", **fields):
    request = {"model": model, "messages": [{"role": "system", "content": prompt}, ASKED]}
    choice = {"message": ANSWER, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 2}
    return {"request": request, "response": {"choices": [choice], "usage": usage}, **fields}


@pytest.fixture
def mixed(tmp_path):
    return write(
        tmp_path / "log.jsonl",
        logged("Ship parcels. Today is 2025-01-01.", reward=1),
        logged("Ship parcels. Today is 2025-01-02.", "openai/big-2025-04-14", reward=0),
        logged("Ship parcels. Today is 2025-01-02.", "small"),
        logged("Write\x1b[2J poems.", region="eu"),
        {"prompt": "Rain?", "completion": "Yes."},
        {"title": "Notes"},
    )


def test_it_groups_by_model_and_system_prompt(mixed):
    found = json.loads(command("summary", mixed, "--json").stdout)
    assert found["forms"] == {"Requests beside responses": 4, "Prompts and completions": 1}
    assert [(g["model"], g["transcripts"], g["mean_reward"]) for g in found["groups"]] == [
        ("big", 2, 0.5),
        ("", 1, None),
        ("small", 1, None),
        ("big", 1, None),
    ]
    assert found["unread_fields"] == {"region": 1}
    assert [each["count"] for each in found["skipped"]] == [1]

    printed = command("summary", mixed)
    assert printed.stdout.splitlines()[1].split()[:11] == [
        *(found["groups"][0]["group"], "big", "2", "2", "2", "0.500"),
        *("2,000", "/", "4", "Ship", "parcels."),
    ]
    assert "Requests beside responses (4)" in printed.stdout
    assert "\x1b" not in printed.stdout
    assert "line 6: skipped" in printed.stderr


def test_show_prints_the_chosen_groups(mixed):
    first, _, third, _ = json.loads(command("summary", mixed, "--json").stdout)["groups"]
    shown = command("show", mixed, "--group", first["group"], "--group", third["group"]).stdout
    assert [json.loads(line).get("reward") for line in shown.splitlines()] == [1, 0, None]
    with pytest.raises(UsageError, match="has no group g123"):
        command("show", mixed, "--group", "g123")


def test_captured_calls_of_several_agents_have_groups_too(captured):
    @rft_handler
    def handler(payload):
        row = logged(payload["prompt"])
        capture_for_model_call().add("chat", row["request"], lambda: row["response"])

    for prompt in ("Ship parcels.", "Ship parcels.", "Write poems."):
        handler({"prompt": prompt})
    flush()
    found = json.loads(command("summary", captured, "--json").stdout)
    assert [each["calls"] for each in found["models"]] == [3]
    assert [(g["transcripts"], g["prompt_tokens"]) for g in found["groups"]] == [
        (2, 2000),
        (1, 1000),
    ]
    assert "Write poems." in command("summary", captured).stdout
    shown = command("show", captured, "--group", found["groups"][1]["group"]).stdout
    assert json.loads(shown)["messages"][0]["content"] == "Write poems."
