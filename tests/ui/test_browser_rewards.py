"""Failing tasks, judges, per-turn advantages and rewritten histories, from the real loop."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from rftkit import rft_handler
from tests.support import steering, training
from tests.support.fake_llm import FakeLLM
from tests.support.fake_vllm import FakeVllm
from tests.ui.runs import say, user
from tests.ui.support import arrive, fact, figure, finish, follow, served, stage


@pytest.fixture
def trained(tmp_path):
    """Trains one step of two rollouts, one after the other. Returns the run's address."""

    def train(agent, respond, train=(), **tables):
        tables |= {"train": {"group_size": 2, **dict(train)}, "agent": {"concurrency": 1}}
        with FakeVllm(respond) as vllm:
            finish(training.run_with(tmp_path, training.ScriptedBackend(vllm), agent, **tables))
        return f"{url}/#/run/run"

    with served(tmp_path) as url:
        yield train


def scripted(before, after):
    """A model that gives each prompt its next answer, from the table for its weights."""
    tables = [{k: itertools.cycle(v) for k, v in table.items()} for table in (before, after)]

    def respond(request):
        table = tables[request["model"] != "policy@0"]
        return str(next(table[request["messages"][-1]["content"]]))

    return respond


@rft_handler
async def worth_its_answer(payload):
    return {"reward": float((await training.ask(payload["prompt"])).message.content)}


def test_failing_tasks_are_marked_and_one_click_from_the_overview(page, trained):
    before = {"a": [0, 1], "solved": [0], "closer": [0], "crashes": [0.25]}
    after = {"solved": [0.75], "closer": [0.5], "crashes": ["no number"]}
    tables = {"validation": list(after), "eval": {"success_threshold": 0.75}}
    page.goto(trained(worth_its_answer, scripted(before, after), **tables))
    follow(page, "see failing", "Validation")
    expect(page.locator("tbody a")).to_have_text(["closer", "crashes"])
    expect(page.locator(".verdicts")).to_have_text(["failingbetter", "failingworse"])
    expect(page.locator("tbody .good")).to_have_count(0)
    follow(page, "1 passing", "Validation")
    expect(page.locator("tbody .good")).to_have_text(["passing", "better"])


def test_of_several_samples_one_that_failed_is_shown_first(page, trained):
    before = {"a": [0, 1], "steady": [0], "shaky": [0]}
    after = {"steady": [1], "shaky": [1, 0.25, 1]}
    tables = {"validation": list(after), "eval": {"samples": 3}}
    page.goto(f"{trained(worth_its_answer, scripted(before, after), **tables)}/validation")
    expect(page.locator(".verdicts > :first-child")).to_have_text(["passing", "1 of 3 failing"])
    expect(page.locator(".scored").last).to_have_text("0.75 0.25")
    follow(page, "shaky", "Task 1")
    expect(page.locator("option:checked").last).to_have_text("2 (failing)")
    expect(page.locator("article .reward")).to_have_text(["0", "0.25"])
    page.get_by_label("Sample").select_option("0")
    expect(page.locator("article .reward")).to_have_text(["0", "1"])


def test_a_judge_alone_gives_scores_and_wins(page, trained):
    @rft_handler
    async def agent(payload):
        await training.ask(payload["prompt"])

    long = "A reply that goes on for a good deal longer than the judge would like."
    respond = scripted({"a": [long, "Brief."], "exam": [long]}, {"exam": ["Brief."]})
    with FakeLLM() as llm:
        url = trained(
            agent, respond, validation=["exam"], judge={"model": llm.model, "api_base": llm.url}
        )
    page.goto(url)
    expect(fact(page, "Wins against the base model")).to_contain_text("50% → 100%+50.0 points")
    page.goto(f"{url}/group/0")
    expect(page.locator("article .assistant .text")).to_have_text(["Brief.", long])
    expect(page.locator("article .judge .role")).to_have_text([re.compile(r"Judge: \d")] * 2)
    expect(page.locator("article .advantage.good")).to_have_text("+1.00")
    follow(page, "Validation")
    expect(page.locator(".verdicts")).to_have_text("judgedbetter")
    follow(page, "exam", "Task 0")
    expect(page.locator("article .judge").last).to_contain_text("Judge: wonShown first, it scored")


def test_each_turn_shows_its_own_advantage_and_where_history_was_rewritten(page, trained):
    rewards = iter([[3, 0], [0, 1]])

    @rft_handler
    async def agent(payload):
        await say(user(payload["prompt"]))
        await say(user(payload["prompt"]), user("In short: hello."))
        return {"reward": next(rewards)}

    url = trained(agent, lambda request: "Hello.", train={"advantage": "per_turn"})
    page.goto(f"{url}/group/0")
    page.locator("article code").first.click()
    arrive(page, re.compile("Rollout "))
    expect(page.locator(".role .advantage.good")).to_have_text("+1.00")
    expect(page.locator(".role .advantage")).to_have_text(["+1.00", "−1.00"])  # noqa: RUF001
    expect(fact(page, "Turns")).to_contain_text("history splits once")
    expect(page.locator(".split")).to_contain_text("kept 1 message of turn 1 and changed the rest")
    follow(page, "Turn 2", "Turn 2 of 2")
    expect(page.locator("main")).to_contain_text("turn 1 had this instead")


def test_a_step_that_went_back_says_so(page, tmp_path):
    with FakeVllm() as vllm:
        finish(steering.go(tmp_path, vllm, steering.scoring(steering.falling), steps=5))
    with served(tmp_path) as url:
        page.goto(f"{url}/#/run/run/steps")
        expect(page.get_by_text("went back to step 2")).to_be_visible()
        page.get_by_role("link", name="Step 5").click()
        expect(page.get_by_text("Validation had fallen, so the run went back")).to_be_visible()
        page.goto(f"{url}/#/run/run/step/6")
        expect(fact(page, "Movement")).to_contain_text("target")
        page.goto(f"{url}/#/run/run")
        expect(stage(page, "GRPO")).to_contain_text("It went back once")
        expect(figure(page, "Validation reward").locator(".legend")).to_have_text("went back")
        movement = figure(page, "Movement")
        expect(movement.locator(".legend")).to_have_text("movedtargetwent back")
        movement.locator("canvas").wait_for()
        for key in ("End", "ArrowLeft"):
            movement.locator(".plot").press(key)
        expect(movement.locator(".tip")).to_have_text("Step 5went back to step 2")
