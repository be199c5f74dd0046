"""The pages of a gate's report."""

from playwright.sync_api import expect

from tests.support.gating import gated, gating, trained_run
from tests.ui.support import arrive, finish, follow, served


def test_the_worst_task_is_first_and_opens_both_conversations(page, tmp_path):
    finish(trained_run(tmp_path))
    with served(tmp_path) as url:
        page.goto(f"{url}/#/run/run/gate")
        expect(page.get_by_text("No gate has been run")).to_be_visible()
        finish(gated(tmp_path, ["1", "0.25", "1"], ["1", "0.75", "0"], by=["kind"]))
        page.reload()
        expect(page.get_by_text("Undecided whether the tuned model")).to_be_visible()
        expect(page.get_by_role("row").filter(has_text="kind = odd")).to_contain_text("worse")
        page.locator("main table a").first.click()
        arrive(page, "Task 1")
        columns = page.locator(".columns > article")
        expect(columns).to_contain_text(["Tuned", "Production"])
        expect(columns).to_contain_text(["0.25", "0.75"])
        expect(columns.get_by_role("link")).to_have_count(0)
        follow(page, "Gate")


def test_a_fail_shows_its_advice_and_a_gate_with_no_task_says_what_to_add(page, tmp_path):
    finish(trained_run(tmp_path))
    finish(gated(tmp_path, ["1", "0"] * 15, ["1"] * 30))
    with served(tmp_path) as url:
        page.goto(f"{url}/#/run/run/gate")
        expect(
            page.get_by_role("listitem").filter(has_text="wide where kind = odd")
        ).to_be_visible()
        expect(page.get_by_role("row").filter(has_text="kind = odd")).to_contain_text(" to ")
        with gating(tmp_path) as made:
            made.test_tasks([{"prompt": "a"}])
            finish(made.gate())
        page.reload()
        expect(page.get_by_text("No held-out task counts. Set tasks.test")).to_be_visible()
        expect(page.locator("main table")).to_have_count(0)
