"""The pages of a gate's report."""

from playwright.sync_api import expect

from tests.support.gating import gated, trained_run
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
