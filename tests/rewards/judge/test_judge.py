"""The judge through real LiteLLM and ART's real `ruler()`, against a server on loopback."""

import asyncio
import json
import subprocess
import sys
import threading
import time

import pytest
from pydantic import ValidationError

from rftkit.errors import RunError, UsageError
from rftkit.records import RolloutRecord, Slot, Status, Trajectory
from rftkit.rewards.judge.judge import Judge, JudgeSettings
from tests.rewards.judge.test_transcript import SYSTEM, assistant, turn, user
from tests.support.fake_llm import (
    COMPLETION_TOKENS,
    PROMPT_TOKENS,
    CutOff,
    Error,
    FakeLLM,
    last_reply,
    scores_json,
    shown_trajectories,
)


@pytest.fixture
def llm(monkeypatch):
    """Scores a trajectory with the number that its last reply starts with."""
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with FakeLLM(rule=lambda messages: float(last_reply(messages).split()[0])) as server:
        yield server


def judge_of(llm, seed=0, **settings):
    defaults = {"model": llm.model, "api_base": llm.url, "retries": 2, "backoff": 0.01}
    return Judge(JudgeSettings(**defaults | settings), seed)


def trajectory(*turns, number=0):
    slot = Slot("task", "train", 0, number, 0)
    return Trajectory(
        RolloutRecord("r", slot, 0, Status.READY, None, None, False, 0, 1), list(turns)
    )


def group(*replies, number=0):
    return [trajectory(turn([SYSTEM, user("Q")], str(each)), number=number) for each in replies]


async def scores(judge, trajectories):
    verdicts = await judge.score(trajectories)
    return verdicts and [verdict.score for verdict in verdicts]


def shown_order(body):
    return [last_reply(messages) for messages in shown_trajectories(body).values()]


async def test_verdicts_come_in_the_given_order_with_their_cost(llm):
    judge = judge_of(llm, model="gpt-4o-mini", rubric="Prefer big numbers.", temperature=0)
    verdicts = await judge.score(group(0.1, 0.9, 0.4))
    assert [(v.score, v.explanation) for v in verdicts] == [
        (score, f"The rule gives {score}.") for score in (0.1, 0.9, 0.4)
    ]
    assert sum(v.prompt_tokens for v in verdicts) == PROMPT_TOKENS
    assert sum(v.completion_tokens for v in verdicts) == COMPLETION_TOKENS
    price = PROMPT_TOKENS * 0.15e-6 + COMPLETION_TOKENS * 0.6e-6
    assert sum(v.cost for v in verdicts) == pytest.approx(price)
    assert judge.spend.cost == pytest.approx(price)
    (request,) = llm.requests
    assert "Prefer big numbers." in request["messages"][0]["content"]
    assert request["temperature"] == 0


async def test_the_order_shown_is_shuffled_by_seed_and_group(llm):
    values = [n / 10 for n in range(8)]
    for seed, number in ((0, 0), (0, 0), (1, 0), (0, 1)):
        assert await scores(judge_of(llm, seed), group(*values, number=number)) == values
    first, again, *others = map(shown_order, llm.requests)
    assert first == again != list(map(str, values))
    assert first not in others


async def test_equal_trajectories_get_one_score_and_nothing_is_printed(llm, capfd):
    judge = judge_of(llm)
    assert await scores(judge, group(0.2, 0.7, 0.2)) == [0.2, 0.7, 0.2]
    llm.script.append(Error(500))
    assert await scores(judge, group(0.3, 0.3)) == [0.3, 0.3]
    assert [len(shown_order(request)) for request in llm.requests] == [2, 1, 1]
    assert capfd.readouterr().out == ""


async def test_rewritten_histories_and_sub_agents_are_scored(llm):
    first = turn([user("Q")], "draft, too long", tools=[{"function": {"name": "lookup"}}])
    trimmed = trajectory(first, turn([user("Q"), assistant("draft"), user("Go on")], "0.2"))
    summarised = trajectory(first, turn([user("Summary so far")], "0.5"))
    delegated = trajectory(
        first,
        turn([SYSTEM, user("Sub-task")], "sub-answer"),
        turn([user("Q"), assistant("draft, too long"), user("Go on")], "0.8"),
    )
    assert await scores(judge_of(llm), [trimmed, summarised, delegated]) == [0.2, 0.5, 0.8]
    sent = llm.requests[0]["messages"][1]["content"]
    assert [sent.count(text) for text in ("draft", "Summary", "sub-answer", "lookup")] == [1] * 4


USABLE = {
    "fenced": lambda usual: f"```json\n{usual}\n```",
    "thinking and prose": lambda usual: f'<think>{{"scores": ?}}</think>Sure: {usual} Done.',
    "ids in reverse": lambda usual: json.dumps({"scores": json.loads(usual)["scores"][::-1]}),
    "ids as numbers": lambda usual: usual.replace('"1"', "1").replace('"2"', "2"),
}
UNUSABLE = {
    "15": (scores_json([("1", 15), ("2", 0.5)]), "15 is not from 0 to 1"),
    "negative": (scores_json([("1", -1), ("2", 0.5)]), "-1 is not from 0 to 1"),
    "NaN": (scores_json([("1", float("nan")), ("2", 0.5)]), "nan is not from 0 to 1"),
    "a word": (scores_json([("1", "good"), ("2", 0.5)]), "valid number"),
    "a boolean": (scores_json([("1", True), ("2", 0.5)]), "valid number"),
    "a missing id": (scores_json([("1", 0.5)]), "each trajectory once"),
    "a repeated id": (scores_json([("1", 0.5), ("1", 0.6)]), "each trajectory once"),
    "prose": ("I like the first.", "I like the first."),
    "cut off": (CutOff('{"scores": [{"traj'), "judge.max_tokens"),
    "a refusal": (Error(400, "flagged as unsafe"), "flagged as unsafe"),
}


@pytest.mark.parametrize("form", USABLE)
async def test_an_untidy_reply_is_matched_by_id(llm, form):
    llm.always = lambda body: USABLE[form](llm.usual_reply(body))
    assert await scores(judge_of(llm), group(0.1, 0.9)) == [0.1, 0.9]
    assert len(llm.requests) == 1


@pytest.mark.parametrize("fault", UNUSABLE)
async def test_a_bad_reply_is_retried_and_then_leaves_the_group_unscored(llm, fault):
    reply, reason = UNUSABLE[fault]
    judge = judge_of(llm)
    llm.script.extend([reply, reply])
    assert await scores(judge, group(0.1, 0.9)) == [0.1, 0.9]
    assert judge.take_alarms() == []

    llm.always = reply
    assert await judge.score(group(0.1, 0.9)) is None
    (warning,) = map(str, judge.take_alarms())
    assert "left 1 group unscored" in warning and reason in warning
    assert judge.take_alarms() == []


async def test_failed_attempts_are_paid_for(llm):
    judge = judge_of(llm)
    llm.script.append("no")
    verdicts = await judge.score(group(0.1, 0.9))
    assert sum(v.prompt_tokens for v in verdicts) == 2 * PROMPT_TOKENS
    llm.always = "no"
    await judge.score(group(0.1, 0.9))
    assert judge.spend.prompt_tokens == 5 * PROMPT_TOKENS


async def test_a_judge_that_never_says_anything_stops_the_run(llm):
    llm.always = ""
    with pytest.raises(RunError, match=r"openai/fake .* was empty\. It last sent: ''"):
        await judge_of(llm).score(group(0.1, 0.9))
    assert len(llm.requests) == 3


async def test_a_judge_that_turns_useless_stops_the_run_with_its_reply(llm):
    judge = judge_of(llm, retries=0)
    llm.script.extend(["Sorry, no."] * 4 + [None] + ["Sorry, no."] * 5)
    outcomes = [await scores(judge, group(0.1, 0.9)) for _ in range(9)]
    assert outcomes == [None] * 4 + [[0.1, 0.9]] + [None] * 4
    with pytest.raises(RunError, match=r"Sorry, no\."):
        await judge.score(group(0.1, 0.9))


async def test_bad_groups_among_good_ones_do_not_stop_the_run(llm):
    judge = judge_of(llm)
    outcomes = await asyncio.gather(*(scores(judge, group(0.1, n)) for n in [1, *[15] * 7]))
    assert outcomes == [[0.1, 1], *[None] * 7]


async def test_a_rate_limit_is_waited_out(llm):
    times = []

    def limited(body):
        times.append(time.monotonic())
        return Error(429, headers={"Retry-After": "0.3"}) if len(times) <= 2 else None

    llm.always = limited
    assert await scores(judge_of(llm), group(0.1, 0.9)) == [0.1, 0.9]
    assert len(times) == 3 and min(times[1] - times[0], times[2] - times[1]) >= 0.29


async def test_an_outage_leaves_groups_to_be_judged_later(llm):
    judge, trajectories = judge_of(llm, retries=1), group(0.1, 0.9)
    llm.always = Error(500, "overloaded")
    assert [await judge.score(trajectories) for _ in range(6)] == [None] * 6
    assert len(llm.requests) == 12
    (warning,) = map(str, judge.take_alarms())
    assert "6 groups" in warning and "overloaded" in warning
    llm.always = None
    assert await scores(judge, trajectories) == [0.1, 0.9]


async def test_a_silent_judge_times_out(llm):
    release = threading.Event()
    llm.always = lambda body: release.wait(120) and None
    judge = judge_of(llm, retries=0, timeout=0.2)
    assert await judge.score(group(0.1, 0.9)) is None
    release.set()
    assert "timed out" in judge.take_alarms()[0].text.lower()


@pytest.mark.parametrize(
    ("status", "fix"),
    [(401, "refused the key"), (403, "refused the key"), (404, "Check `judge.model`")],
)
async def test_a_refused_key_or_model_stops_at_once(llm, status, fix):
    llm.always = Error(status)
    with pytest.raises(RunError, match=fix):
        await judge_of(llm).score(group(0.1, 0.9))
    assert len(llm.requests) == 1


async def test_transcripts_shrink_until_they_fit_the_judges_window(llm):
    too_long = Error(400, "This model's maximum context length is 2048 tokens.")
    llm.always = lambda body: too_long if len(body["messages"][1]["content"]) > 6000 else None
    long = group("0.1 " + "a" * 9000, "0.9 " + "b" * 9000)
    assert await scores(judge_of(llm), long) == [0.1, 0.9]
    assert "characters cut" in llm.requests[-1]["messages"][1]["content"]


async def test_concurrency_is_bounded_and_used(llm):
    pair, running, most = threading.Barrier(2), [], []

    def in_pairs(body):
        running.append(body)
        most.append(len(running))
        pair.wait(120)
        time.sleep(0.05)
        running.pop()

    llm.always = in_pairs
    judge = judge_of(llm, concurrency=2)
    verdicts = await asyncio.gather(*(judge.score(group(0, n / 10)) for n in range(1, 7)))
    assert [each[1].score for each in verdicts] == [n / 10 for n in range(1, 7)]
    assert {sum(v.prompt_tokens for v in each) for each in verdicts} == {PROMPT_TOKENS}
    assert max(most) == 2


@pytest.mark.parametrize(
    ("tuned", "base", "outcome"),
    [("0.5", "0.4", 1), ("0.4", "0.5", 0), ("0.4 a", "0.4 b", 0.5), ("0.4", "0.4", 0.5)],
)
async def test_comparing_cancels_a_liking_for_the_first_place(llm, tuned, base, outcome):
    llm.always = lambda body: scores_json(
        (name, llm.rule(messages) + 0.3 * (name == "1"))
        for name, messages in shown_trajectories(body).items()
    )
    assert (await judge_of(llm).compare(*group(tuned, base))).win == outcome


async def test_half_a_comparison_is_no_comparison(llm):
    llm.script.append(None)
    llm.always = Error(503)
    assert await judge_of(llm).compare(*group(0.9, 0.1)) is None


async def test_keys_come_from_the_environment(llm, monkeypatch):
    with pytest.raises(UsageError, match="Set JUDGE_KEY"):
        await judge_of(llm, api_key_env="JUDGE_KEY").start()
    with pytest.raises(UsageError, match="Set OPENAI_API_KEY"):
        await judge_of(llm, api_base=None).start()
    monkeypatch.setenv("JUDGE_KEY", "secret")
    await judge_of(llm, api_key_env="JUDGE_KEY").score(group(0, 1))
    monkeypatch.setenv("OPENAI_API_KEY", "not for a server of your own")
    await judge_of(llm).score(group(0, 1))
    assert llm.keys == ["secret", "no-key"]
    with pytest.raises(ValidationError):
        JudgeSettings(model="m", api_key="secret")


@pytest.mark.parametrize("model", ["my-model", "my-org/my-model"])
async def test_a_model_without_a_provider_gets_the_fix(llm, model):
    with pytest.raises(UsageError, match=f"openai/{model}"):
        await judge_of(llm, model=model).start()


def test_importing_is_light():
    code = (
        "import sys, rftkit.tasks; from rftkit.rewards.judge.judge import *\n"
        "Judge(JudgeSettings(model='m'), 0)\n"
        "print(*{'art', 'litellm', 'openai', 'pyarrow', 'boto3', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
