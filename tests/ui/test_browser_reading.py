"""Thoughts, tool results, filters and names: what makes a run easy to read, and to find again."""

import shutil

from playwright.sync_api import expect

from rftkit.rollouts.describe import describe_reward
from tests.support import tiny_models
from tests.support.fake_vllm import call
from tests.ui.runs import user
from tests.ui.support import NOT_FOUND, arrive, figure, follow, refresh, served, status
from tests.ui.written import Written


def test_a_thought_stands_apart_from_the_answer_and_the_choice_of_view_is_kept(page, run):
    tiny_models.tokenizer().backend_tokenizer.save(str(run.store.run_dir / "tokenizer.json"))
    thoughtful = [user("Which team?")], {"content": "Billing.", "reasoning": "It is a refund."}
    first, second = run.conversation(thoughtful), run.conversation(thoughtful)
    page.goto(f"{run.url}/rollout/{first}")
    reply = page.locator(".assistant").last
    for view, shaded in (("Tokens", 1), ("Text", 0)):
        expect(reply.locator(".reasoning .text")).to_have_text("It is a refund.")
        expect(reply.locator("> .text").first).to_have_text("Billing.")
        page.get_by_role("link", name=view, exact=True).click()
        page.goto(f"{run.url}/rollout/{second}")
        page.reload()
        expect(page.locator("[aria-current=true]")).to_have_text(view)
        expect(reply.locator(".tokens")).to_have_count(shaded)


def test_a_turn_shows_each_of_several_tool_results(page, run):
    calls = {"content": None, "tool_calls": [call("add", a=1), call("add", a=2)]}
    results = [{"role": "tool", "content": text} for text in ("one", "two")]
    later = [user("Add."), {"role": "assistant", **calls}, *results]
    id_ = run.conversation(([user("Add.")], calls), (later, {"content": "Three."}))
    page.goto(f"{run.url}/rollout/{id_}/turn/3")
    expect(page.locator(".tool .text")).to_have_text(["one", "two"])


def test_figures_are_rounded_as_in_the_terminal(page, run):
    rewards = [0.6375, 0.8125, 0.2125, 0.1875, 0.0625, 2 / 3]
    for step, reward in enumerate(rewards, 1):
        run.steps([step], entropy=reward)
    page.goto(f"{run.url}/steps")
    for step, reward in enumerate(rewards, 1):
        expect(page.locator("tr", has_text=f"Step {step}")).to_contain_text(describe_reward(reward))


def test_the_task_filter_has_a_field(page, run):
    run.rollouts([1, 0])
    _, last = run.rollouts([1, 0], step=2)
    page.goto(f"{run.url}/rollouts")
    page.get_by_label("Task id").fill("train-0")
    page.keyboard.press("Enter")
    expect(page.locator("tbody b")).to_have_text(["1", "1"])
    page.goto(f"{run.url}/rollout/{last}")
    follow(page, "Every rollout of this task", "Rollouts")
    expect(page.get_by_label("Task id")).to_have_value("train-1")
    expect(page.locator("tbody b")).to_have_text(["0", "0"])


def test_the_tabs_fit_the_narrowest_phone(page, run):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(run.url)
    expect(page.locator("#tabs a")).to_have_count(5)
    last = page.locator("#tabs a").last.bounding_box()
    assert last["x"] + last["width"] <= 320 == page.evaluate("document.documentElement.scrollWidth")


def test_an_open_run_keeps_its_name_when_a_namesake_begins(page, tmp_path, expected):
    expected.append(NOT_FOUND)
    with Written(tmp_path / "a" / "default") as first, served(tmp_path) as url:
        page.goto(f"{url}/#/run/default/steps")
        arrive(page, "Steps")
        with Written(tmp_path / "b" / "default"):
            first.steps([1])
            refresh(page)
            expect(page.locator("tbody")).to_contain_text("Step 1")
            expect(status(page)).to_have_text("collecting")
            page.goto(url)
            expect(page.locator("tbody a")).to_have_text(["b/default", "default"])
            with served(tmp_path) as restarted:
                page.goto(f"{restarted}/#/run/default")
                expect(page.locator("main")).to_contain_text("named default: a/default, b/default")
                page.goto("about:blank")


def test_a_comparison_names_its_lines_and_outlives_a_deleted_run(page, tmp_path, expected):
    expected.append(NOT_FOUND)
    for name in "abc":
        with Written(tmp_path / name) as each:
            each.steps([1, 2])
            each.complete()
    with served(tmp_path) as url:
        page.goto(f"{url}/#/compare?run=a&run=b&run=c")
        legend = figure(page, "Training reward").locator(".legend span")
        expect(legend).to_have_text(["a", "b", "c"])
        shutil.rmtree(tmp_path / "b")
        refresh(page)
        expect(legend).to_have_text(["a", "c"])
        expect(page.locator("main")).to_contain_text("b is left out. There is no run named b.")
