"""A long conversation is held and written once, however its requests repeat it."""

import pytest

from rftkit import capture_for_model_call, rft_handler
from tests.support.capturing import captured, recorded, saved

__all__ = ["captured"]

REPLY = {"choices": [{"message": {"content": "Go on."}, "finish_reason": "stop"}]}
TURNS = 100


def history(turns, topic="a"):
    messages = []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"{topic} {turn} " + "x" * 7000})
        messages.append({"role": "assistant", "content": "Go on."})
    return messages[:-1]


def with_a_cache_mark(turn):
    *earlier, last = history(turn)
    return [*earlier, last | {"cache_control": {"type": "ephemeral"}}]


AGENTS = {
    "appends": history,
    "keeps a window": lambda turn: history(turn)[-99:],
    "takes turns with another": lambda turn: history((turn + 1) // 2, "ab"[turn % 2]),
    "moves a cache mark": with_a_cache_mark,
}


@rft_handler
def agent(payload):
    capture = capture_for_model_call()
    for turn in range(1, TURNS + 1):
        capture.add("chat", {"messages": AGENTS[payload["kind"]](turn)}, lambda: REPLY)
    return capture.size


@pytest.mark.parametrize("hook", ["", "builtins:str.strip"])
@pytest.mark.parametrize("kind", AGENTS)
def test_memory_and_the_file_grow_with_the_conversation(kind, hook, captured, monkeypatch):
    monkeypatch.setenv("RFT_CAPTURE_REDACT", hook)
    held = agent({"kind": kind})

    requests = [call["request"]["messages"] for call in recorded(captured)]
    assert requests == [AGENTS[kind](turn) for turn in range(1, TURNS + 1)]
    (file,) = captured.rglob("*.json")
    assert max(held, file.stat().st_size) < 1_600_000


def test_it_is_one_transcript_with_every_reply(captured):
    agent({"kind": "appends"})
    (transcript,) = saved(captured)
    assert len(transcript.replies) == TURNS
