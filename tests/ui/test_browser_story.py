"""The Overview as a run's story, with the failures of every phase, from the real loop."""

import asyncio
import itertools
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from openai import AsyncOpenAI
from playwright.sync_api import expect

from rftkit import current_rollout, rft_handler
from rftkit.errors import RunError, UsageError
from rftkit.store import Store
from rftkit_adapters.openai import wrap_client
from tests.support import steering, training
from tests.support.fake_llm import COMPLETION_TOKENS, PROMPT_TOKENS, Error, FakeLLM
from tests.support.fake_vllm import FakeVllm
from tests.ui.support import arrive, fact, figure, finish, follow, refresh, served, stage

NO_RETRIES = {"retries": 0}


@pytest.fixture
def home(tmp_path):
    """The address of the run that a test trains in its folder."""
    with served(tmp_path) as url:
        yield f"{url}/#/run/run"


@contextmanager
def in_the_background(work, *releases):
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(asyncio.run, work)
        try:
            yield done
        finally:
            for each in releases:
                each.set()
        done.result()


def see(page, address, locator, text):
    """Looks at a live page until it says this."""
    deadline = time.monotonic() + 60
    page.goto(address)
    while not any(text in each for each in locator.all_text_contents()):
        assert time.monotonic() < deadline, page.inner_text("main")
        refresh(page)
        time.sleep(0.1)


def wait_for_the_run(folder):
    while True:
        with suppress(UsageError):  # Its store is yet to be made.
            if training.recorded(folder).record.get("config"):
                return
        time.sleep(0.02)


def alarm(page, phase):
    return page.locator(".alarms li").filter(has=page.get_by_text(phase, exact=True))


def policy_step():
    return int(current_rollout().model.partition("@")[2])


def deployed_on(llm):
    """An agent whose reward is the number that the model replies."""
    client = wrap_client(AsyncOpenAI(base_url=llm.url, api_key="its own", max_retries=0))

    @rft_handler
    async def agent(payload):
        messages = [{"role": "user", "content": payload["prompt"]}]
        done = await client.chat.completions.create(model="big", messages=messages)
        return {"reward": float(done.choices[0].message.content)}

    return agent


def test_a_validation_that_lost_most_tasks_says_so_and_is_not_the_best(page, home, tmp_path):
    rewards = itertools.cycle([0, 1])

    @rft_handler
    async def agent(payload):
        await training.ask(prompt := payload["prompt"])
        if not prompt.isdigit():
            return {"reward": next(rewards)}
        if policy_step() and prompt != "0":
            raise ConnectionError("The database is away.")
        return {"reward": float(prompt < "5")}

    with FakeVllm() as vllm:
        backend = training.CheckpointingBackend(vllm, tmp_path / "run")
        tables = {"validation": "0123456789", "agent": NO_RETRIES}
        finish(training.run_with(tmp_path, backend, agent, **tables))
    page.goto(home)
    expect(fact(page, "Success")).to_contain_text("50% → 100%on only 1 of 10 tasks")
    expect(fact(page, "Validation reward")).to_contain_text("of 10 tasks, best 0.5 at step 0")
    expect(stage(page, "GRPO")).to_contain_text("9 lost to the environment (environment_error)")
    expect(page.locator(".exported")).to_contain_text("Nothing to export")
    expect(figure(page, "Validation reward")).to_contain_text("lost too many tasks to count")
    failed = alarm(page, "Validation after step 1")
    expect(failed).to_contain_text("9 rollouts failed with environment_error")
    expect(failed).to_contain_text("The database is away.")
    failed.get_by_role("link", name="Read them").click()
    expect(page.locator("tbody tr")).to_have_count(9)
    follow(page, "Validation")
    expect(fact(page, "After, step 1")).to_contain_text("1 of 10 tasks, so it cannot be the best")
    page.goto(home.removesuffix("run/run"))
    expect(page.locator("tbody")).to_contain_text("on only 1 of 10 tasks")


@pytest.mark.parametrize("status", [500, 401])
def test_a_teachers_outage_is_not_a_weak_teacher(page, home, tmp_path, status):
    with FakeVllm(lambda body: "0") as vllm, FakeLLM() as llm:
        replies = {"a": "1", "b": "0"}
        down = Error(status, "The teacher is away.")
        llm.always = lambda body: replies.get(body["messages"][0]["content"], down)
        tables = {"warm_start": {"model": "production"}, "agent": NO_RETRIES}
        tables["train"] = {"steps": 0}
        backend = training.ScriptedBackend(vllm)
        summary = finish(training.run_with(tmp_path, backend, deployed_on(llm), *"abcde", **tables))
    assert "passed 1 of 2 tasks (50.0%) and lost 3 more to failures" in str(summary)
    page.goto(home)
    warm = stage(page, "Warm start")
    expect(warm).to_contain_text("Teacher: 1 of 2 tasks passed (50%), 3 tasks lost to failures")
    expect(alarm(page, "Teacher")).to_contain_text("3 rollouts failed with")
    expect(alarm(page, "Teacher")).to_contain_text("The teacher is away.")

    warm.get_by_role("link", name="1 of 2 tasks passed").click()
    expect(page.locator("tbody .badge")).to_have_text(["passed"])
    expect(page.locator("tbody td").last).to_have_text(str(COMPLETION_TOKENS))
    page.get_by_label("Outcome").select_option("not_passed")
    expect(page.locator("tbody .badge")).to_have_text(["did not pass"])
    page.locator("tbody a").click()
    expect(fact(page, "Answered by")).to_contain_text("production")
    expect(page.locator(".heading .badge")).to_have_text("did not pass")
    expect(page.locator(".assistant .role")).to_contain_text(f"{COMPLETION_TOKENS} tokens")
    follow(page, "Turn 1", "Turn 1 of 1")
    expect(fact(page, "Prompt tokens")).to_contain_text(f"{PROMPT_TOKENS:,}")


def test_the_failures_of_the_step_under_way_show_live_and_after_it_fails(page, home, tmp_path):
    release, numbers = threading.Event(), itertools.count()

    @rft_handler
    async def agent(payload):
        await training.ask("hello")
        if next(numbers) == 3:
            await asyncio.to_thread(release.wait)
        raise ConnectionError("The database is away.")

    with FakeVllm() as vllm, pytest.raises(RunError):
        work = training.run_with(tmp_path, training.ScriptedBackend(vllm), agent, agent=NO_RETRIES)
        with in_the_background(work, release):
            wait_for_the_run(tmp_path)
            see(page, home, alarm(page, "Step 1, under way"), "3 rollouts failed")
            expect(stage(page, "GRPO")).to_contain_text("Step 1: collecting, 0 rollouts done")
            follow(page, "Step 1")
            expect(fact(page, "Environment failures")).to_contain_text("3 environment_error")
    page.goto(home)
    expect(alarm(page, "Step 1, never finished")).to_contain_text("4 rollouts failed")
    expect(figure(page, "Environment failures").locator(".legend")).to_have_text(
        "environment_error"
    )


def test_an_adaptive_step_explains_its_reward(page, home, tmp_path):
    rewards = iter([0, 0, 0, 0, 1, 1, 1, 1])

    @rft_handler
    async def agent(payload):
        await training.ask("hello")
        return {"reward": next(rewards)}

    with FakeVllm() as vllm:
        train = {"group_size": 8, "adaptive_groups": True}
        finish(training.run_with(tmp_path, training.ScriptedBackend(vllm), agent, train=train))
    page.goto(f"{home}/step/1")
    expect(fact(page, "Reward")).to_have_text("Reward0mean of 2 first-round rollouts")
    expect(page.locator(".rounds")).to_contain_text("Training uses all 8, whose mean is 0.5.")
    expect(page.locator(".tile", has_text="first round").locator(".reward")).to_have_text(["0"] * 2)
    expect(page.locator(".tile", has_text="later round")).to_have_count(6)


def test_a_warm_start_shows_live_and_then_what_each_stage_added(page, home, tmp_path):
    taught, trained = threading.Event(), threading.Event()

    class Held(training.CheckpointingBackend):
        async def train_supervised(self, batches):
            await asyncio.to_thread(trained.wait)
            return await super().train_supervised(batches)

    def teacher(body):
        if body["messages"][0]["content"] == "b":
            taught.wait()
        return "1"

    noise = itertools.cycle(["0", "0.1"])

    def student(body):
        if not body["messages"][0]["content"].isdigit():
            return next(noise)
        return {"policy@0": "0.03", "policy@1": "0.8"}.get(body["model"], "0.6")

    with FakeVllm(student) as vllm, FakeLLM() as llm:
        llm.always, warm = teacher, stage(page, "Warm start")
        tables = {"validation": map(str, range(30)), "agent": {"concurrency": 1}}
        tables["warm_start"] = {"model": "production", "epochs": 1}
        backend = Held(vllm, tmp_path / "run")
        work = training.run_with(tmp_path, backend, deployed_on(llm), "a", "b", **tables)
        with in_the_background(work, taught, trained):
            wait_for_the_run(tmp_path)
            see(page, home, warm, " of 2 tasks")
            expect(warm.locator(".live")).to_contain_text("The teacher has run")
            taught.set()
            see(page, home, warm, "Training on step 1 of at least 1")
            expect(page.locator("figure")).to_have_count(0)
            expect(page.locator(".exported")).to_have_text("There is nothing to export yet.")
            page.goto(f"{home}/step/1")
            expect(page.locator(".heading .badge")).to_have_text("in progress")

    page.goto(home)
    expect(stage(page, "Base model").locator(".figure")).to_have_text("0.03 reward")
    expect(warm.locator(".figure")).to_have_text("0.8 reward")
    expect(warm).to_contain_text("Teacher: 2 of 2 tasks passed")
    gains = training.recorded(tmp_path).stages
    assert [gain.amount for gain in gains] == ["+0.770 in mean reward", "-0.200 in mean reward"]
    for name, gain in zip(("Warm start", "GRPO"), gains, strict=True):
        for words in (gain.amount, gain.conclusion, gain.evidence):
            expect(stage(page, name)).to_contain_text(words)
    expect(stage(page, "GRPO")).to_contain_text("1 step, 8 rollouts")
    for name in ("Base model", "Warm start", "GRPO"):
        expect(stage(page, name)).to_contain_text("30 validation rollouts")
    expect(stage(page, "GRPO")).to_contain_text("2 lessons taught")
    expect(page.locator(".exported")).to_contain_text("after step 1. They validated best.")
    expect(figure(page, "Warm start loss").locator("canvas")).to_be_visible()
    expect(figure(page, "Training reward").locator(".legend")).to_have_text(
        "warm starttaught a lesson"
    )
    expect(figure(page, "Loss")).to_have_count(0)
    follow(page, "Steps")
    expect(page.get_by_text("warm start", exact=True)).to_have_count(1)
    follow(page, "Step 1")
    expect(fact(page, "Loss")).to_have_text("Loss1")
    follow(page, "Validation")
    expect(page.get_by_label("After")).to_contain_text("Step 1 (warm start, best)")


def test_it_says_why_a_run_ended_early_and_its_time_leaves_out_a_pause(page, home, tmp_path):
    agent = steering.scoring(lambda step: 20 if step >= 4 else 5)
    with FakeVllm() as vllm:
        finish(steering.go(tmp_path, vllm, agent, steps=2, stop_at=0.9))
        with Store.open(tmp_path / "run") as store:
            times = {key: store.run()[key] - 7200 for key in ("started_at", "ended_at")}
            finish(store.set_run(**times))
        _, summary = finish(steering.go(tmp_path, vllm, agent, steps=9, stop_at=0.9))
    reason = summary.history()[-1]
    assert "train.stop_at = 0.9" in reason
    page.goto(home)
    arrive(page, "run")
    expect(page.locator(".message")).to_have_text(f"It ended early, after step 4{reason}")
    expect(fact(page, "Time").locator("dd").first).to_have_text(re.compile(r"^[\d.]+ s$"))
    expect(fact(page, "Time")).to_contain_text("not counting a pause of 2 h 0 min")
    expect(page.locator(".exported")).to_contain_text("Export takes the weights after step 4.")
    expect(stage(page, "Gate")).to_contain_text("--gate 0.05")
