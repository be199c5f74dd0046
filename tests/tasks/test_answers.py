import pytest

from rftkit.tasks.agents.answers import reward_for


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("Malmö.", "malmö", 1),
        ("It left on Monday.\n**Answer:** `Shipped`.", "shipped", 1),
        ("Answer: 3\nNo, wait.\nFinal answer: 42", "42", 1),
        ("It costs 42 euros.", "42", 0.5),
        ("Answer: packed, shipped or delivered", "shipped", 0.5),
        ("包裹在北京。", "北京", 0.5),
        ("It was shipped.\nAnswer: packed", "shipped", 0),
        ("142, 42.5 or 1.42", "42", 0),
        ("unpacked", "packed", 0),
        ("axb", "a.b", 0),
        ("", "0", 0),
    ],
)
def test_a_reply_is_compared_with_the_answer(reply, answer, reward):
    assert reward_for(reply, answer) == reward
