"""Pages left open while a real `rftkit train` process loads, is killed, resumes and ends."""

import asyncio
import itertools
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from rftkit.ui.launch import listen
from tests.support import ROOT
from tests.support.fake_vllm import FakeVllm
from tests.support.training import write_tasks
from tests.ui.support import CLOSED, arrive, environment, fact, follow, refresh, served, status

CONFIG = """
model = "scripted"
agent.target = "tests.ui.trainer:agent"
tasks = {train = "train.jsonl", validation = "validation.jsonl"}
train = {steps = 2, groups_per_step = 1, group_size = 2}
"""


class Project:
    """Its model holds back the training rollouts of step 2 until `held` is false."""

    def __init__(self, folder):
        self.folder, self.held, self._calls = folder, True, itertools.count()
        (folder / "rft.toml").write_text(CONFIG)
        write_tasks(folder / "train.jsonl", ["practice"])
        write_tasks(folder / "validation.jsonl", ["exam"])

    async def respond(self, request):
        updates = int(request["model"].removeprefix("policy@"))
        if request["messages"][0]["content"] == "exam":
            return str(updates / 4)
        while updates and self.held:
            await asyncio.sleep(0.02)
        return str(next(self._calls) % 2)

    @contextmanager
    def training(self, *arguments):
        command = [sys.executable, "-m", "tests.ui.trainer", self.model.url, "train", self.folder]
        command += ["--run-dir", self.folder / "run", *arguments]
        options = {"cwd": ROOT, "env": environment(), "text": True}
        with subprocess.Popen(command, stderr=subprocess.PIPE, **options) as process:
            try:
                yield process
            finally:
                process.kill()


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    with FakeVllm(project.respond) as project.model:
        yield project


def read_until(process, start):
    """The first line of what is left of its output that begins with `start`."""
    return next(line for line in process.stderr if line.startswith(start))


@pytest.mark.full
def test_every_page_follows_a_kill_and_a_resume(page, project):
    with served(project.folder) as url:
        with project.training("--no-ui") as trainer:
            read_until(trainer, "step 1/2")
            page.goto(f"{url}/#/run/run/rollouts")
            expect(page.locator("tbody .live")).to_have_count(2)
            held = page.locator("tbody code").first.inner_text()
            pages = {"rollouts": page}
            for address in ("", "step/2", f"rollout/{held}", "validation/0"):
                pages[address] = page.context.new_page()
                pages[address].goto(f"{url}/#/run/run/{address}")
                expect(status(pages[address])).to_have_text("collecting")
            overview, step = pages[""], pages["step/2"]

        refresh(page)
        for each in pages.values():
            expect(status(each)).to_have_text("killed")
            expect(each.locator(".live")).to_have_count(0)
        for address, count in (("rollouts", 2), ("step/2", 2), (f"rollout/{held}", 1)):
            expect(pages[address].get_by_text("environment: interrupted")).to_have_count(count)
        expect(step.get_by_text("never finished")).to_be_visible()
        failures = overview.locator("figure", has_text="Environment failures")
        expect(failures.locator(".legend")).to_have_text("interrupted")
        for outcome, text in (("pending", "No rollout matches."), ("interrupted", "2 found")):
            page.get_by_label("Outcome").select_option(outcome)
            expect(page.locator("main")).to_contain_text(text)

        project.held = False
        with project.training("--no-ui") as trainer:
            assert trainer.wait() == 0
        refresh(page)
        for each in pages.values():
            expect(status(each)).to_have_text("completed")
        expect(fact(overview, "Validation reward")).to_contain_text("0 → 0.5")
        expect(pages["validation/0"].locator("main")).to_contain_text("After: step 2")
        expect(fact(step, "Environment failures")).to_contain_text("2 interrupted")
        expect(step.locator(".tile", has_text="interrupted")).to_contain_text(["left out"] * 2)
        overview.bring_to_front()
        expect(failures.locator("canvas")).to_be_visible()  # it is drawn a frame after its box
        failures.locator(".plot").press("End")
        expect(failures.locator(".tip")).to_have_text("Step 2interrupted2")
        follow(step, "Group 1")
        expect(step.locator("article", has_text="interrupted")).to_contain_text(["left out"] * 2)


def test_a_trainers_own_dashboard_is_there_from_loading_to_the_final_state(page, project, expected):
    expected += CLOSED
    with listen("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    (project.folder / "loading").touch()
    with project.training("--ui-port", str(port)) as trainer:
        read_until(trainer, "Loading scripted")
        page.goto(f"http://127.0.0.1:{port}/#/run/run")
        expect(status(page)).to_have_text("starting")
        page.clock.fast_forward(600_000)
        expect(fact(page, "Time")).to_contain_text("10 min")

        (project.folder / "loading").unlink()
        assert read_until(trainer, "Dashboard: ") == f"Dashboard: http://127.0.0.1:{port}\n"
        # From here on the page is as a hidden tab is: it asks nothing unless it is told to.
        page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
        project.held = False
        assert trainer.wait() == 0

    expect(status(page)).to_have_text("completed")
    expect(fact(page, "Validation reward")).to_contain_text("0 → 0.5")
    expect(page.locator("#closed")).to_have_text(
        "The run completed, and the dashboard has closed. "
        f"To open it again, run rftkit ui {project.folder / 'run'}"
    )
    follow(page, "see failing", "Validation")
    expect(fact(page, "After, step 2")).to_contain_text("0.5")
    page.locator("tbody a").click()
    arrive(page, "This page cannot be shown")

    # The dashboard comes back just after the page's first request.
    page.route("**/api/task*", lambda request: request.abort("connectionrefused"), times=1)
    with served(project.folder / "run", port):
        with page.expect_response("**/api/status*"):
            refresh(page)
        refresh(page)
        arrive(page, "Task 0")
        expect(page.locator("#closed")).to_be_empty()


def test_a_trainers_own_dashboard_shows_that_it_was_killed(page, project, expected):
    expected += CLOSED
    with project.training("--ui-port", "0") as trainer:
        page.goto(read_until(trainer, "Dashboard: ").split()[1] + "/#/run/run/steps")
        expect(status(page)).to_have_text("collecting")
    expect(status(page)).to_have_text("killed")
    expect(page.locator("#closed")).to_contain_text(re.compile("was killed.*rftkit ui"))


@pytest.mark.parametrize("mistake", ["tasks.train=absent.jsonl", "agent.target=absent.py:agent"])
def test_a_mistake_in_the_set_up_comes_with_no_address(project, mistake):
    with project.training("--ui-port", "0", "--set", mistake) as trainer:
        said = trainer.stderr.read()
        assert (trainer.wait(), "absent" in said, "Dashboard" in said) == (2, True, False)
