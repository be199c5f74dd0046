"""The dashboard in Chromium, on runs that the real loop made."""

import re

import pytest
from playwright.sync_api import Error, expect

from rftkit import rft_handler
from rftkit.records import Step
from rftkit.store import Store
from tests.support import training
from tests.support.fake_vllm import FakeVllm
from tests.ui.runs import MARKUP
from tests.ui.support import (
    CLOSED,
    NOT_FOUND,
    arrive,
    ask,
    dashboard,
    finish,
    follow,
    refresh,
    served,
)


def addresses(url):
    rollout = f"rollout/{ask(url, 'group', run='scripted', group=0)['rollouts'][0]['id']}"
    return {
        "": "scripted",
        "step/1": "Step 1",
        "group/0": "Group 0",
        "rollouts?q=onerror": "Rollouts",
        rollout: re.compile("Rollout "),
        f"{rollout}/turn/2": "Turn 2 of 3",
        "validation": "Validation",
        "validation/1": "Task 1",
    }


def test_from_the_list_of_runs_to_a_single_turn(page, url, made):
    page.goto(url)
    follow(page, "tiny")
    for title in ("Training reward", "Validation reward", "Loss", "Entropy", "Importance ratio"):
        expect(
            page.get_by_role("group", name=f"{title}, by step").locator("canvas")
        ).to_be_visible()
    expect(page.get_by_role("list", name="Alarms")).to_contain_text("Raise sampling.max_tokens")
    follow(page, "Steps")
    follow(page, "Step 2")
    expect(page.locator(".tile")).to_have_count(8)
    follow(page, "Group 3")
    expect(page.locator("article .advantage")).to_have_count(4)
    rollout_id = page.locator("article code").first.inner_text()
    follow(page, rollout_id, f"Rollout {rollout_id}")
    follow(page, "Turn 2", "Turn 2 of 2")

    with Store.read(made.folder / "tiny") as store:
        turn = store.trajectory(rollout_id).turns[1]
    titles = [each.get_attribute("title") for each in page.locator(".message .token").all()]
    shown = [int(id_) for title in titles for id_ in title.partition("id ")[2].split(", ")]
    assert shown == turn.token_ids
    expect(page.locator("pre").first).to_contain_text("<|start|>user\nGo on.<|end|>")
    page.reload()
    arrive(page, "Turn 2 of 2")


def test_markup_stays_text_on_every_page_and_none_is_wider_than_a_phone(page, url, expected):
    expected.append(NOT_FOUND)
    page.set_viewport_size({"width": 380, "height": 800})
    for address, title in addresses(url).items():
        page.goto(f"{url}/#/run/scripted/{address}")
        arrive(page, title)
        expect(page.locator("main")).to_contain_text("<script>window.ran = 1</script>")
        assert page.locator("main :is(script, img)").count() == 0
        assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 380]
    page.goto(f"{url}/#/run/{MARKUP.replace('/', '%2F')}")
    expect(page.locator("main")).to_contain_text(f"There is no run named {MARKUP}")


def test_the_browser_itself_refuses_to_parse_a_string(page, url, expected):
    expected.append("TrustedHTML")
    page.goto(url)
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>text</b>'")


def test_a_rollout_shows_its_calls_results_splits_and_judge(page, url):
    page.goto(f"{url}/#/run/scripted/group/0")
    page.locator("article code").first.click()
    arrive(page, re.compile("Rollout "))
    expect(page.locator(".call")).to_contain_text('add({"a": 2')
    expect(page.locator(".reasoning > *")).to_have_text(["thinking", "Two numbers."])
    expect(page.locator(".tool .text")).to_have_text(MARKUP)
    expect(page.locator(".judge .text")).to_have_text(f"A fair attempt. {MARKUP}")
    expect(page.locator(".split").last).to_contain_text("kept 1 message of turn 2")
    page.get_by_role("link", name="Tokens").click()
    expect(page.locator("main")).to_contain_text("tokenizer.json is not on this machine")

    page.goto(f"{url}/#/run/scripted")
    follow(page, "Read them", "Rollouts")
    page.locator("tbody tr").click()
    expect(page.locator(".error .text")).to_contain_text(f"The tool broke: {MARKUP}")


def test_the_keyboard_alone_gets_everywhere(page, url):
    page.goto(url)
    arrive(page, "Runs")
    for keys, title in (
        ("j Enter", "tiny"),
        ("j End ArrowLeft Enter", "Step 2"),
        ("]", "Step 3"),
        ("j j k Enter", "Group 4"),
        ("u", "Step 3"),
        ("4", "Validation"),
        ("j Enter", "Task 0"),
        ("/", "Rollouts"),
    ):
        for key in keys.split():
            page.keyboard.press(key)
        arrive(page, title)
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    page.keyboard.type("THREE\n")
    expect(page.locator("mark")).to_have_text(["three"] * 2)
    assert page.url.endswith("/rollouts?q=THREE")

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.keyboard.press("Escape")
    for closing in ("Escape", "Enter"):
        page.keyboard.press("?")
        expect(page.get_by_role("dialog")).to_contain_text("Up a level")
        page.keyboard.press(closing)
        expect(page.get_by_role("dialog")).to_be_hidden()
    page.keyboard.press("t")
    page.reload()
    arrive(page, "Rollouts")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_runs_are_overlaid_and_a_drag_zooms(page, url):
    page.goto(url)
    follow(page, "Compare all", "Compare runs")
    curve = page.get_by_role("group", name="Training reward, by step")
    curve.locator("canvas").wait_for()
    curve.press("Home")
    means = [
        ask(url, "overview", run=run)["steps"][0]["reward_mean"] for run in ("scripted", "tiny")
    ]
    shown = [float(text) for text in curve.locator(".tip b").all_inner_texts()]
    assert shown == pytest.approx(means, abs=1e-3)
    expect(page.locator("tr", has_text="train.advantage")).to_contain_text("per_turn")

    page.goto(f"{url}/#/run/tiny")
    arrive(page, "tiny")
    area = curve.locator(".u-over")
    middle = area.bounding_box()["width"] / 2  # of steps 1 to 3
    area.hover(position={"x": 5, "y": 20})
    page.mouse.down()
    area.hover(position={"x": middle, "y": 20})
    page.mouse.up()
    expect(page).to_have_url(f"{url}/#/run/tiny?from=1&to=2")


def test_misses_outages_and_metrics_are_shown_apart(page, tmp_path):
    endings = iter([None, KeyError("team"), KeyError("team"), ConnectionError("away"), None])

    @rft_handler
    async def agent(payload):
        await training.ask("hello")
        if error := next(endings):
            raise error
        return {"reward": 1, "metrics": {MARKUP: 7}}

    with FakeVllm() as vllm:
        finish(training.run_with(tmp_path, training.ScriptedBackend(vllm), agent))
    with dashboard(tmp_path) as url:
        page.goto(f"{url}/#/run/run")
        for title in ("Misses", "Environment failures", f"agent/{MARKUP}"):
            expect(page.locator("main")).to_contain_text(title)
        page.goto(f"{url}/#/run/run/step/1")
        shown = ["Reward0.5", "Misses22 agent_error", "failures11 environment_error", f"{MARKUP}7"]
        for text in shown:
            expect(page.locator("dl.facts")).to_contain_text(text)
        expect(page.locator(".tile", has_text="environment: ")).to_contain_text("left out")
        page.locator(".tile", has_text="miss: agent_error").first.click()
        expect(page.locator("dl.facts")).to_contain_text("Reward0scored as a miss")


def test_a_search_goes_on_until_it_has_covered_the_run(page, made, monkeypatch):
    monkeypatch.setattr("rftkit.ui.search.SECONDS", -1)  # one rollout for each request
    with served(made.folder) as url:
        page.goto(f"{url}/#/run/scripted/rollouts?q=held+out&order=lowest")
        expect(page.locator("main")).to_contain_text("2 found, all 21 searched")
        expect(page.locator("tbody b")).to_have_text(["0", "1"])


def test_a_live_run_behind_a_token_updates_until_the_dashboard_stops(page, tmp_path, expected):
    expected += ["status of 403", *CLOSED]
    with Store.open(tmp_path) as store:
        with dashboard(tmp_path, token="right") as url:
            page.goto(f"{url}/#/run/{tmp_path.name}/steps")
            for token, result in (("wrong", "was refused"), ("right", "No step has finished")):
                page.get_by_label("Token").fill(token)
                page.keyboard.press("Enter")
                expect(page.locator("main")).to_contain_text(result)
            finish(store.add_step(Step(1, 1, 0.5, 1, 10, {1: "trained"}), {}))
            refresh(page)
            expect(page.locator("tbody")).to_contain_text("Step 1")
        expect(page.get_by_text("disconnected")).to_be_visible()
        expect(page.locator("#run .badge")).to_have_text("last seen starting")
        expect(page.locator("tbody")).to_contain_text("Step 1")
