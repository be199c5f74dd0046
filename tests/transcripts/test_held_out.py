"""Which transcripts hold a validation task's prompt."""

# ruff: noqa: RUF001

import html
import json
import unicodedata

import pytest

from rftkit.records import Task, Transcript
from rftkit.tasks import TaskSet
from rftkit.tasks.agents.replay import RECORDED
from rftkit.transcripts.held_out import HeldOutPrompts


def is_held_out(message, train, validation):
    train, validation = ([Task("", {"prompt": p}) for p in each] for each in (train, validation))
    transcript = Transcript("", [{"role": "user", "content": message}])
    return bool(HeldOutPrompts(TaskSet(train, validation, [], [], "")).tasks_in(transcript))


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


PROMPTS = [
    "我的包裹在哪里",
    "退款？",
    "荷物はどこですか",
    "พัสดุของฉันอยู่ที่ไหน",
    "제 소포는 어디에 있나요",
    "मेरा पार्सल कहाँ है",
    "أين طردي الآن؟",
    "Где посылка",
    "Kargom nerede?",
    "Où est l'étiquette de mon colis",
    "Two lines:\nis this the second",
]


@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize(
    "wording",
    [
        "Route this: {}\nAnswer with a team.".format,
        "请分类：{}。只回答团队名称".format,
        "次の「{}」に答えて".format,
        "<ticket>\u200f{}\u200f</ticket>".format,
        lambda prompt: json.dumps({"ticket": prompt, "plan": "gold"}),
        lambda prompt: f"<p>{html.escape(prompt)}</p>",
        lambda prompt: "Ticket:\n" + unicodedata.normalize("NFD", prompt),
        lambda prompt: "Ticket: " + " ".join(prompt.split()),
        "Question: {} Answer:".format,
        "Tickets:\n- {}\nRoute each.".format,
        lambda prompt: repr({"ticket": f'"{prompt}"'}),
    ],
)
def test_a_prompt_is_found_in_any_script(prompt, wording):
    assert is_held_out(wording(prompt), ["other"], [prompt])
    others = [each for each in PROMPTS if each != prompt]
    assert not is_held_out(wording(prompt), ["other"], others)


@pytest.mark.parametrize(
    ("message", "prompt"),
    [
        ("请回答我的包裹在哪里谢谢", "我的包裹在哪里"),
        ("ช่วยตอบพัสดุของฉันอยู่ที่ไหนด้วย", "พัสดุของฉันอยู่ที่ไหน"),
        ("제 소포는 어디에 있나요라는 질문", "제 소포는 어디에 있나요"),
        ("ग्राहक पूछता है मेरा पार्सल कहाँ है जवाब दें", "मेरा पार्सल कहाँ है"),
        ("Der Kunde fragt wo ist mein Paket bitte antworte", "Wo ist mein Paket"),
        ("Клиент спрашивает где моя посылка ответь ему", "Где моя посылка"),
        ("يسأل العميل، أين طردي الآن، فأجبه", "أين طردي الآن"),
    ],
)
def test_a_prompt_is_found_with_no_punctuation_around_it(message, prompt):
    assert is_held_out(message, ["other"], [prompt])


def test_a_longer_training_prompt_is_a_task_of_its_own_inside_the_agents_words():
    assert not is_held_out("请分类：我的卡在哪里买的", ["我的卡在哪里买的"], ["我的卡在哪里"])


def talk(system, user):
    return Transcript(
        "", [{"role": "system", "content": system}, {"role": "user", "content": user}]
    )


def test_each_task_is_named_even_if_a_replay_has_trained_on_the_message():
    asked = "Route: Where is my card"
    replayed = Task("r", {"prompt": asked, RECORDED: {}})
    card, parcel = ({"prompt": f"Where is my {thing}"} for thing in ("card", "parcel"))
    tasks = TaskSet([replayed], [Task("v", card)], [], [], "", test=[Task("t", parcel)])
    held_out = HeldOutPrompts(tasks)
    assert held_out.tasks_in(talk("Be brief.", asked)) == {"v"}
    assert held_out.tasks_in(talk("They ask: Where is my parcel", asked)) == {"v", "t"}


def test_an_example_in_a_standing_system_prompt_rules_nothing_out():
    held_out = HeldOutPrompts(TaskSet([], [Task("v", {"prompt": "Where is my card"})], [], [], ""))
    standing = [talk("Such as: Where is my card", asked) for asked in ("a", "b")]
    assert held_out.without([*standing, talk("They ask: Where is my card", "Go")]) == standing
