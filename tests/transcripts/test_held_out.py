"""Which transcripts hold a validation task's prompt."""

import pytest

from rftkit.records import Task, Transcript
from rftkit.tasks import TaskSet
from rftkit.transcripts.held_out import HeldOutPrompts


def is_held_out(message, train, validation):
    train, validation = ([Task("", {"prompt": p}) for p in each] for each in (train, validation))
    transcript = Transcript("", [{"role": "user", "content": message}])
    return HeldOutPrompts(TaskSet(train, validation, [], [], "")).are_in(transcript)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Where is my card", True),
        ("  where is  my CARD\n", True),
        ("Route this: Where is my card\nAnswer with a team.", True),
        ("Refund", True),
        ("What is 2 + 2?", True),
        ("Where is my card reader", False),
        ("Where is my card? I am abroad.", False),  # a training task of its own
        ("Refund, or else.", False),
        ("What is 2 + 22?", False),
    ],
)
def test_a_prompt_is_found_inside_an_agents_own_words(message, expected):
    validation = ["Where is my card", "Refund", [{"role": "user", "content": "What is 2 + 2?"}]]
    assert is_held_out(message, ["Where is my card? I am abroad."], validation) is expected


def test_a_prompt_that_all_tasks_share_holds_nothing_out():
    assert not is_held_out("Play the game.", ["Play the game."] * 9, ["Play the game."])
