"""Every page and fold-out of runs that were really trained, found by following their links."""

import re
from collections import Counter, deque
from urllib.parse import parse_qsl

import pytest
from playwright.sync_api import expect

from tests.support.tiny_models import save_model
from tests.ui import runs
from tests.ui.support import finish, follow, served

# Opens a page and all its fold-outs, and reports what it then holds.
LOOK = """async address => {
    await new Promise(done => {
        addEventListener("drawn", done, {once: true});
        if (location.hash === address) dispatchEvent(new Event("reread"));
        else location.hash = address;
    });
    const all = selector => [...document.querySelectorAll(selector)];
    all("details").forEach(each => each.open = true);
    while (all(".plot").length > all(".plot canvas").length)
        await new Promise(requestAnimationFrame);
    const labels = all("main :is(.facts dt, th.number, figure h3, [data-term])");
    const isExplained = each => each.title || each.querySelector("[title]");
    return {
        links: all("a[href^='#/']").map(each => each.getAttribute("href")),
        reports: all("[aria-label=Report] option").map(each => each.value),
        text: document.querySelector("main").innerText,
        charts: all("figure h3").map(each => each.textContent),
        unexplained: labels.filter(each => !isExplained(each)).map(each => each.textContent),
        isFault: all(".notice").length > 0,
        width: document.documentElement.scrollWidth,
    };
}"""
ALIKE = 2
"""How many pages are opened of those that differ only in a number or an id."""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    model = save_model(tmp_path_factory.mktemp("model"), hidden_size=96)
    finish(runs.taught(folder / "taught", model))
    finish(runs.replayed(folder / "replayed", model))
    with served(folder) as url:
        yield url


def kind_of(address):
    """Every step, report and filter is a kind of its own, and so is each split's rollout."""
    path, _, query = address.partition("?")
    path = re.sub(r"/rollout/[^/]+", "/rollout/ID", path)
    path = re.sub(r"/(group|validation|gate|turn)/\d+", r"/\1/N", path)
    values = dict(parse_qsl(query))
    named = ("name", "split", "outcome") if path.endswith(("N", "ID")) else ()
    named = named or ("name", "split", "outcome", "show", "result", "change", "view")
    return path, *(values.get(name) for name in named), "slice" in values and "N" not in path


def test_every_page_and_fold_out_opens_fits_a_phone_and_explains_its_figures(page, trained):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(trained)
    page.locator("h1").wait_for()
    waiting, opened, charts = deque(["#/"]), Counter(), set()
    texts = []
    found = set(waiting)
    while waiting:
        address = waiting.popleft()
        is_many = re.search(r"/(rollout|group|gate)/", address)
        if opened[kind_of(address)] >= (ALIKE if is_many else 1):
            continue
        opened[kind_of(address)] += 1
        seen = page.evaluate(LOOK, address)
        problems = re.findall(r"undefined|NaN|\[object|\bnull\b|\bfalse\b", prose_of(seen["text"]))
        assert (seen["isFault"], seen["unexplained"], problems) == (False, [], []), address
        assert seen["width"] == 390, address
        charts.update(seen["charts"])
        texts.append(seen["text"])
        reports = [f"#/run/taught/gate?name={name}" for name in seen["reports"]]
        new = [each for each in dict.fromkeys(seen["links"] + reports) if each not in found]
        found.update(new)
        waiting += new

    paths = {kind[0].removeprefix("#/") for kind in opened}
    pages = ("steps", "step/1", "group/N", "rollouts", "rollout/ID", "rollout/ID/turn/N", "gate")
    for run in ("taught", "replayed"):
        assert {f"run/{run}/{each}" for each in (*pages, "validation", "validation/N")} <= paths
    assert "compare" in paths
    assert len({kind[1] for kind in opened if kind[0] == "#/run/taught/gate/N"}) == 3
    wanted = {"Warm start loss", "Movement", "importance_ratio_trimmed", "The cascade's curve"}
    assert wanted <= charts
    for words in ("Teacher: ", "later round", "of transcript chat-", "Judge: ", "kind = date"):
        assert any(words in text for text in texts), words


def prose_of(text):
    """Without the lines of raw JSON and of the config, which may hold any word."""
    return re.sub(r'(?m)^( +"|[\w.]+\t).*$', "", text)


def test_a_replayed_task_reads_as_a_turn_of_its_conversation(page, trained):
    page.goto(f"{trained}/#/run/replayed/validation")
    expect(page.locator("tbody a")).to_have_text([re.compile(f"Turn {n}: Hi") for n in (1, 2)])
    page.locator("tbody a").last.click()
    expect(page.get_by_label("Task", exact=True).locator("dd")).to_have_text(
        [re.compile(r"Hi \d"), re.compile(r"Turn 2 of transcript chat-\d"), "yes"]
    )
    expect(page.get_by_label("Shared prompt")).to_contain_text("Ok?")
    follow(page, "Steps")
    follow(page, "Step 1")
    expect(page.locator(".group > p").first).to_have_text(re.compile(r"Turn \d: Hi \d"))
