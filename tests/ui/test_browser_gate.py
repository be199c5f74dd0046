"""The pages of a gate's report."""

import asyncio
import json
import re
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from rftkit import rft_handler
from rftkit.evaluation.cost import Price, Prices
from rftkit.evaluation.gate.recommendation import recommend
from tests.support.fake_llm import COMPLETION_TOKENS, FakeLLM, last_reply
from tests.support.gating import gated, gating, save_adapter, trained_run
from tests.support.routing import sure
from tests.ui.support import arrive, fact, figure, finish, follow, refresh, served, stage

ONES = ["1"] * 20
PRICES = Prices(Price(2, 10, 2), server_cost=100)


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gated")
    finish(trained_run(folder))
    return folder


@pytest.fixture
def tab(untouched, tmp_path):
    """The Gate tab of a trained run in the test's folder."""
    shutil.copytree(untouched, tmp_path, symlinks=True, dirs_exist_ok=True)
    with served(tmp_path) as url:
        yield f"{url}/#/run/run/gate"


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


def headline(page):
    return part(page, "Decision").locator("h2")


def tasks(page):
    return page.locator("table").last.locator("tbody a")


def test_a_fail_and_a_cascade_each_say_what_to_do_and_what_it_saves(page, tab, tmp_path):
    page.goto(tab)
    expect(page.locator(".command")).to_have_text(
        f"rftkit eval rft.toml --run-dir {tmp_path / 'run'} --gate 0.05"
    )
    with gating(tmp_path) as made:
        made.answer([sure(0.9, "1"), sure(0.1, "0")] * 24, ["1"] * 48)
        made.test_tasks({"prompt": str(n), "kind": n % 2} for n in range(24))
        rows = (json.dumps({"prompt": str(n)}) for n in range(24, 48))
        (tmp_path / "validation.jsonl").write_text("\n".join(rows))
        failed = finish(made.gate(prices=PRICES))
        refresh(page)
        expect(headline(page)).to_have_text("Do not switch yet")
        expect(part(page, "Why")).to_contain_text(failed.evidence)
        expect(part(page, "Why")).to_contain_text("wide where kind = 1")
        expect(part(page, "What was measured")).to_contain_text("scripted after step 1 of this run")
        expect(part(page, "What was measured")).to_contain_text("24 test tasks")
        commands = [each.command for each in recommend(failed, tmp_path / "run").actions]
        expect(part(page, "What to do next").locator("code")).to_have_text(commands)
        assert shlex.split(commands[0])[-5:] == ["--gate", "0.2", "--step", "1", "--cascade"]
        passed = finish(made.gate(cascade=True, prices=PRICES))

    refresh(page)
    expect(headline(page)).to_have_text("Route part of the traffic")
    expect(fact(page, "Calls kept")).to_contain_text("50%")
    expect(fact(page, "Bill for 1,000 tasks")).to_contain_text("$2.50 → $1.2550% less")
    expect(fact(page, "Server pays for itself at")).to_contain_text(f"{passed.money.break_even:,}")
    expect(part(page, "What to do next")).to_contain_text("rftkit export")
    expect(page.get_by_label("Report").locator("option")).to_contain_text(
        ["Route part of the traffic: cascade after step 1", "Do not switch yet: tuned model after"]
    )
    curve = figure(page, "The cascade's curve")
    curve.locator("canvas").wait_for()
    curve.locator(".plot").press("Home")
    expect(curve.locator(".tip")).to_have_text(re.compile(r"^\$0.00 at a confidence of 0.*50%$"))
    curve.locator(".plot").press("End")
    expect(curve.locator(".tip")).to_have_text("$2.50production, on test tasks100%")
    assert re.search(r"50% +100.0% +\+0.000 +\$1.25 +chosen", str(passed))
    follow(page, "1", "Task 1")
    expect(page.locator("article .role .badge")).to_have_text("production: unsure, confidence 0.1")
    follow(page, "Overview", "run")
    expect(stage(page, "Gate")).to_contain_text("Route part of the traffic")
    expect(stage(page, "Gate")).to_contain_text("$2.50 → $1.25")


def test_it_says_when_it_measured_the_base_model_or_nothing(page, tab, tmp_path):
    save_adapter(tmp_path / "run", 0, link="latest")
    finish(gated(tmp_path, ONES, ONES, step="0"))
    page.goto(tab)
    expect(headline(page)).to_have_text("Switch")
    expect(part(page, "Decision").locator(".warning")).to_contain_text(
        ["has had no training", "after step 0, which are not the run's best"]
    )
    expect(part(page, "What was measured")).to_contain_text("Untrained model: scripted, which this")
    expect(page.locator("main")).not_to_contain_text("Tuned")
    with gating(tmp_path) as made:
        made.test_tasks([{"prompt": "a"}])
        finish(made.gate())
    refresh(page)
    expect(part(page, "Decision")).to_contain_text("No held-out task counts. Set tasks.test")
    expect(page.locator("main table")).to_have_count(0)


def test_slices_and_lost_tasks_lead_to_their_conversations_and_back(page, tab, tmp_path):
    tuned = ["1", "0.25", "outage", *["1"] * 41]
    finish(gated(tmp_path, tuned, ["1", "0.75", *["1"] * 42], by=["kind"]))
    page.goto(tab)
    follow(page, "1 task lost to failures", "Gate")
    expect(page.locator(".cause > *")).to_have_text(
        ["environment: environment_error", "The database is down."]
    )
    follow(page, "2", "Task 2")
    expect(page.locator("article .error")).to_contain_text("The database is down.")

    follow(page, "Gate")
    follow(page, "kind = odd", "Gate")
    expect(tasks(page)).to_have_text([str(n) for n in range(1, 41, 2)])
    expect(page.get_by_text("where kind = odd")).to_be_in_viewport()
    follow(page, "1", "Task 1")
    columns = page.locator(".columns > article")
    expect(columns).to_contain_text(["Tuned model", "Production"])
    expect(columns.locator(".reward")).to_have_text(["0.25", "0.75"])
    expect(columns.last.locator(".assistant .role")).to_contain_text(f"{COMPLETION_TOKENS} tokens")
    expect(columns.last.locator(".top .badge")).to_have_text("did not pass")
    expect(columns.get_by_role("link")).to_have_count(0)
    page.keyboard.press("u")
    follow(page, "More ›", "Gate")  # noqa: RUF001
    follow(page, "41", "Task 41")
    page.keyboard.press("]")
    arrive(page, "Task 43")
    page.keyboard.press("u")
    expect(page.locator(".pager")).to_contain_text("Page 2 of 2")
    expect(page.get_by_role("link", name="43", exact=True)).to_be_focused()


def test_a_judges_reasons_are_one_click_from_its_verdict(page, tab, tmp_path):
    with (
        gating(tmp_path, ["2", "0"], ["1", "1"]) as made,
        FakeLLM(rule=lambda messages: float(last_reply(messages)) / 4) as llm,
    ):
        inner = made.agent().__wrapped__

        @rft_handler
        async def unrewarded(payload):
            await inner(payload)

        config = made.config(judge={"model": llm.model, "api_base": llm.url})
        finish(made.gate(config=config, agent=unrewarded))
    page.goto(tab)
    expect(fact(page, "Win rate")).to_contain_text("50%")
    follow(page, "1", "Task 1")
    expect(page.locator(".judge .role")).to_have_text(["Judge: lost", "Judge: won"])
    expect(page.locator(".judge .text")).to_contain_text(["gives 0.0.", "gives 0.25."])


def test_samples_are_chosen_by_the_rules_of_blame_and_the_others_can_be_read(page, tab, tmp_path):
    ours, theirs = iter(["outage", "0.5", "0.25"]), iter(["no number", "-1", "-2"])
    with gating(tmp_path, [lambda _: next(ours)], [lambda _: next(theirs)]) as made:
        finish(made.gate(config=made.config(eval={"samples": 3})))
    page.goto(tab)
    follow(page, "0", "Task 0")
    rewards = page.locator("article .reward")
    expect(rewards).to_have_text(["0.25", "−1"])  # noqa: RUF001
    chooser = page.get_by_label("Tuned model's sample")
    expect(chooser.locator("option")).to_have_text(
        ["1: failed, and not scored", "2: 0.5", "3: 0.25"]
    )
    page.get_by_label("Production's sample").select_option(label="1: a miss")
    expect(rewards).to_have_text(["0.25", "−2"])  # noqa: RUF001
    chooser.select_option("0")
    expect(page.locator("article .top .badge")).to_have_text(
        ["environment: environment_error", "miss: agent_error"]
    )


def test_the_tab_follows_newer_reports_and_a_link_keeps_to_its_own(page, tab, tmp_path):
    finish(gated(tmp_path, ONES, ONES))
    page.goto(tab)
    expect(headline(page)).to_have_text("Switch")
    copied = page.context.new_page()
    copied.goto(page.url)
    expect(headline(copied)).to_have_text("Switch")

    release = threading.Event()
    failing = ["outage", "0", lambda _: release.wait() and "1", *ONES[3:]]
    with gating(tmp_path, ["0"] * 20, failing) as made, ThreadPoolExecutor(1) as pool:
        asked = len(made.llm.requests)
        done = pool.submit(asyncio.run, made.gate(fresh=True))
        try:
            while len(made.llm.requests) < asked + 3 and not done.done():
                page.wait_for_timeout(20)
            refresh(page)
            expect(page.locator("main .live")).to_contain_text("production, 1 of 20 rollouts")
            expect(page.locator(".alarms")).to_contain_text("The database is down.")
        finally:
            release.set()
        done.result()
    refresh(page)
    expect(headline(page)).to_have_text("Do not switch yet")
    expect(page.locator(".news")).to_contain_text("A newer gate has ended")
    expect(copied.locator(".news")).to_contain_text("The latest is: Do not switch yet")
    expect(headline(copied)).to_have_text("Switch")
    first, newest = sorted((tmp_path / "run").glob("gates/*/report.json"))
    assert [each.url.rpartition("=")[2] for each in (copied, page)] == [
        each.parent.name for each in (first, newest)
    ]

    for damage, words in (("{", "cannot be read"), ('{"format": 99}', "newer rftkit")):
        newest.write_text(damage)
        refresh(page)
        expect(headline(page)).to_have_text("This report cannot be read")
        expect(part(page, "Decision").locator("p").first).to_contain_text(words)
    follow(page, "Overview", "run")
    expect(stage(page, "Gate")).to_contain_text("Its latest report cannot be read.")
