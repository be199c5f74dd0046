"""The pages of a run that began with a teacher."""

from playwright.sync_api import expect

from rftkit import rft_handler
from tests.support import training
from tests.support.fake_llm import FakeLLM
from tests.support.fake_vllm import FakeVllm
from tests.ui.support import arrive, fact, finish, follow, served


@rft_handler
async def worth_its_answer(payload):
    return {"reward": float((await training.ask(payload["prompt"])).message.content)}


def test_the_base_the_teacher_and_the_warm_start_are_shown(page, tmp_path):
    with FakeVllm(lambda body: str(int(body["model"] != "policy@0"))) as vllm, FakeLLM() as llm:
        llm.always = "1"
        tables = {"validation": ["v"], "warm_start": {"model": llm.model, "api_base": llm.url}}
        backend = training.ScriptedBackend(vllm)
        finish(training.run_with(tmp_path, backend, worth_its_answer, **tables))
    with served(tmp_path) as url:
        page.goto(f"{url}/#/run/run")
        expect(fact(page, "After the warm start")).to_contain_text("step 1, before GRPO")
        expect(fact(page, "Steps")).to_contain_text("1 update")
        fact(page, "Teacher").get_by_role("link").click()
        arrive(page, "Rollouts")
        expect(page.get_by_text("teacher, step 0")).to_have_count(1)
        page.locator("main table a").first.click()
        expect(page.locator("main .message").last).to_contain_text("1")
        follow(page, "Steps")
        expect(page.get_by_text("warm start", exact=True)).to_have_count(1)
        follow(page, "Step 1")
        expect(page.get_by_text("trains on transcripts")).to_be_visible()
        follow(page, "Validation")
        expect(page.get_by_label("After")).to_contain_text("Step 1 (warm start)")
