"""What pages say of a run that is going on, has stopped, or has got worse."""

import shutil
import sqlite3
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support import ROOT
from tests.ui.support import NOT_FOUND, arrive, fact, follow, refresh, served, status

# Charts are drawn on a canvas, so their labels can be read only as they are written.
KEEP_LABELS = """
const write = CanvasRenderingContext2D.prototype.fillText;
CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
    if (this.textAlign === "right") this.canvas.dataset.highest = text;
    write.call(this, text, ...rest);
};
"""
HOLDS = {
    "you point at a chart": (
        "",
        lambda page: page.locator(".u-over").first.hover(),
        lambda page: page.mouse.move(0, 0),
    ),
    "a dropdown has the focus": (
        "/validation",
        lambda page: page.get_by_label("Before").focus(),
        lambda page: page.keyboard.press("Escape"),
    ),
    "text is selected": (
        "",
        lambda page: page.locator("h1").dblclick(),
        lambda page: page.evaluate("getSelection().empty()"),
    ),
}


def test_a_fall_is_shown_with_the_first_the_latest_and_the_best(page, run):
    run.validation(0, [1, 1, 1, 0, 0])
    run.validation(2, [1, 0, 0, 0, 0])
    page.goto(run.url)
    expect(fact(page, "Validation reward")).to_contain_text("0.6 → 0.2−0.400, best 0.6 at step 0")  # noqa: RUF001
    expect(fact(page, "Success")).to_contain_text("60% → 20%")
    expect(page.locator("dl.facts .bad")).to_have_count(3)

    run.validation(1, [1, 1, 1, 1, 0])
    for address, title in (("", "Runs"), ("compare?run=run", "Compare runs")):
        page.goto(run.url.removesuffix("run/run") + address)
        arrive(page, title)
        expect(page.locator("tbody tr")).to_contain_text(["0.6 → 0.2"])
        expect(page.locator("tbody tr")).to_contain_text(["best 0.8 at step 1"])
    page.goto(f"{run.url}/validation")
    expect(fact(page, "Latest, step 2")).to_contain_text("20% success")


@pytest.mark.parametrize("reason", HOLDS)
def test_a_page_in_use_says_that_it_is_paused_and_its_status_goes_on(page, run, reason):
    address, hold, let_go = HOLDS[reason]
    run.validation(0, [0.25])
    run.steps([1])
    page.goto(run.url + address)
    hold(page)
    run.validation(1, [0.875])
    run.set(status="training")
    refresh(page)
    expect(status(page)).to_have_text("training")
    expect(page.locator("#paused")).to_have_text(f"Updates are paused while {reason}")
    expect(page.locator("main")).not_to_contain_text("0.875")
    let_go(page)
    expect(page.locator("main")).to_contain_text("0.875")
    expect(page.locator("#paused")).to_be_empty()


def test_a_paused_list_of_runs_or_rollouts_does_not_hide_a_kill(page, run):
    run.rollouts([None])
    listed = page.context.new_page()
    listed.goto(run.url.removesuffix("run/run"))
    listed.locator("h1").dblclick()
    page.goto(f"{run.url}/rollouts")
    page.get_by_label("Split").focus()
    expect(page.locator("tbody .live")).to_be_visible()
    run.kill()
    refresh(page)
    expect(listed.locator("tbody .badge")).to_have_text("killed")
    assert listed.evaluate("String(getSelection())").strip() == "Runs"
    expect(status(page)).to_have_text("killed")
    expect(page.locator("tbody .live")).to_be_hidden()


def test_a_run_whose_folder_is_deleted_is_no_longer_live(page, run, expected):
    expected.append(NOT_FOUND)
    page.goto(run.url)
    expect(status(page)).to_have_text("collecting")
    shutil.rmtree(run.store.run_dir)
    refresh(page)
    arrive(page, "Not found")
    expect(status(page)).to_have_text("unreadable")


def test_the_validation_page_says_why_it_is_empty(page, run):
    page.goto(f"{run.url}/validation")
    expect(page.locator(".empty")).to_contain_text("It needs tasks.validation")
    for change, words in (
        (lambda: run.set(status="starting"), "The run is starting."),
        (lambda: run.set(status="validating"), "The first validation is running."),
        (lambda: (run.rollouts([None], "validation", 0), run.kill()), "never finished"),
    ):
        change()
        refresh(page)
        expect(page.locator(".empty")).to_contain_text(words)


def test_there_is_no_step_after_the_last(page, run, expected):
    expected.append(NOT_FOUND)
    run.set(config={"model": "written", "train": {"steps": 2}})
    run.steps([1])
    page.goto(f"{run.url}/steps")
    follow(page, "Watch the next step", "Step 2")
    expect(page.locator(".heading .badge")).to_have_text("not begun")
    run.steps([2])
    refresh(page)
    expect(fact(page, "Reward")).to_be_visible()
    expect(page.locator("a[rel=next]")).to_have_attribute("aria-disabled", "true")
    follow(page, "Steps")
    expect(page.get_by_text("Watch the next step")).to_have_count(0)
    run.complete()
    page.goto(f"{run.url}/step/3")
    expect(page.locator("main")).to_contain_text("run has no step 3.")
    expect(status(page)).to_have_text("completed")


def test_an_axis_of_zeros_goes_up_to_one(page, run):
    run.steps([1], loss=0)
    run.validation(0, [0])
    run.validation(1, [0])
    page.add_init_script(KEEP_LABELS)
    page.goto(run.url)
    page.get_by_text("More curves").click()
    for title, top in (("Loss", "1"), ("Validation reward", "1"), ("Validation success", "100%")):
        canvas = page.get_by_role("group", name=f"{title}, by step").locator("canvas")
        expect(canvas).to_have_attribute("data-highest", top)


def test_a_run_of_the_first_release_opens_with_its_dead_rollout_marked(page, tmp_path):
    (tmp_path / "old").mkdir()
    with closing(sqlite3.connect(tmp_path / "old" / "store.db")) as db:
        db.executescript((ROOT / "tests/support/format_1.sql").read_text())
    with served(tmp_path) as url:
        page.goto(f"{url}/#/run/old")
        expect(fact(page, "Validation reward")).to_contain_text("1 → 1")
        follow(page, "Validation")
        expect(page.locator(".verdicts > :first-child")).to_have_text(["passing", "unscored"])
        follow(page, "Steps")
        follow(page, "Open the unfinished step", "Step 2")
        expect(page.get_by_text("environment: interrupted")).to_have_count(1)
