"""`rftkit train` with a real engine and real workers, under signals and kill -9."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.dispatch import is_gone
from tests.support.training import recorded, trajectories, write_tasks

GROUP_SIZE, EPOCHS = 4, 2
CONFIG = """
model = "{model}"
agent = {{ target = "agent.py:handler", processes = 2, retries = 20 }}
tasks = {{ train = "train.jsonl" }}
sampling = {{ max_tokens = 4 }}
backend = {{ device = "cpu", threads = 1 }}
[train]
epochs = {epochs}
groups_per_step = 2
adaptive_groups = false
group_size = {group_size}
max_staleness = {staleness}
"""


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Trainer:
    def __init__(self, folder, model):
        self.folder, self.model, self.process = folder, model, None

    def prepare(self, tasks, staleness):
        shutil.copy(Path(__file__).with_name("chaos_agent.py"), self.folder / "agent.py")
        write_tasks(self.folder / "train.jsonl", map(str, range(tasks)))
        sizes = {"epochs": EPOCHS, "group_size": GROUP_SIZE, "staleness": staleness}
        (self.folder / "rft.toml").write_text(CONFIG.format(model=self.model, **sizes))
        (self.folder / "workers").mkdir()
        (self.folder / "acknowledged").touch()
        self.allow(0)

    def start(self):
        command = [sys.executable, "-m", "rftkit", "train", ".", "--run-dir", "run"]
        with (self.folder / "log").open("w") as log:
            self.process = psutil.Popen(
                command, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT, process_group=0
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def acknowledged(self):
        lines = (self.folder / "acknowledged").read_text().split("\n")[:-1]
        return {name: float(reward) for name, reward in map(str.split, lines)}

    def allow(self, rewards):
        (self.folder / "allowing").write_text(str(rewards))
        (self.folder / "allowing").replace(self.folder / "allowed")

    def run_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def advance(self, rewards):
        """Returns, with rollouts still running, once that many more rewards are acknowledged."""
        target = len(self.acknowledged()) + rewards
        self.allow(target + 8)
        self.run_until(lambda: len(self.acknowledged()) >= target)

    def engines(self):
        found = []
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                found += [child] * ("rftkit.backends.child" in child.cmdline())
        return found

    def workers(self):
        busy = {int(path.name) for path in (self.folder / "workers").iterdir()}
        return [c for c in self.process.children() if c.pid in busy and not is_gone(c.pid)]

    def end(self, cause):
        """The trainer's exit status after `cause()`, once all its processes are gone."""
        family = self.process.children(recursive=True)
        cause()
        status = self.process.wait(240)
        wait_until(lambda: all(is_gone(child.pid) for child in family))
        return status

    def kill(self, victim, chance):
        if victim == "worker":
            self.run_until(self.workers)
            chance.choice(self.workers()).kill()
            return
        if victim == "trainer":
            assert recorded(self.folder).status in ("collecting", "training")
            self.end(self.process.kill)
            assert recorded(self.folder).status == "killed"
        else:
            assert self.end(self.engines()[0].kill) == 1
            assert "error: The model's process ended with status -9" in self.log
            assert recorded(self.folder).status == "failed"
        self.start()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from tests.support.tiny_models import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def trainer(tmp_path, model):
    trainer = Trainer(tmp_path, model)
    yield trainer
    if trainer.process and trainer.process.poll() is None:
        trainer.end(trainer.process.kill)


def survive(trainer, victims, staleness, seed):
    chance, tasks = random.Random(seed), 5 * len(victims)
    trainer.prepare(tasks, staleness)
    trainer.start()
    for victim in chance.sample(victims, len(victims)):
        trainer.advance(chance.randint(1, 16))
        # A step is a fraction of a second, so this reaches updates and checkpoints too.
        time.sleep(chance.choice([0, chance.uniform(0, 0.2)]))
        trainer.kill(victim, chance)
    assert trainer.end(lambda: trainer.allow(10**9)) == 0, trainer.log

    steps = recorded(trainer.folder).steps
    rollouts = {t.rollout.id: t.rollout for t in trajectories(trainer.folder)}
    for name, reward in trainer.acknowledged().items():
        assert (rollouts[name].rewards, rollouts[name].consumed) == ([reward], True)
    step_of = {group: step.step for step in steps for group in step.groups}
    assert sorted(g for step in steps for g in step.groups) == list(range(tasks * EPOCHS))
    assert [step.policy_step for step in steps] == list(range(1, len(steps) + 1))
    trained = [rollout for rollout in rollouts.values() if rollout.consumed]
    per_epoch = Counter((r.slot.group // tasks, r.slot.task_id) for r in trained)
    assert list(per_epoch.values()) == [GROUP_SIZE] * tasks * EPOCHS
    assert all(0 <= step_of[r.slot.group] - 1 - r.policy_step <= staleness for r in trained)
    assert len(list((trainer.folder / "run" / "checkpoints").iterdir())) == 1


@pytest.mark.timeout(900)
def test_a_run_survives_losing_its_trainer_and_its_engine(trainer):
    survive(trainer, ["trainer", "engine"], staleness=1, seed=0)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_survives_ten_kills(trainer, staleness):
    survive(trainer, ["trainer"] * 3 + ["engine"] * 3 + ["worker"] * 4, staleness, seed=staleness)


@pytest.mark.parametrize(
    ("number", "moment"), [(signal.SIGINT, "collecting"), (signal.SIGTERM, "loading")]
)
def test_a_signal_stops_the_run_and_leaves_no_process(trainer, number, moment):
    trainer.prepare(tasks=2, staleness=0)
    trainer.start()
    trainer.run_until(trainer.workers if moment == "collecting" else trainer.engines)

    # A terminal signals the whole process group.
    assert trainer.end(lambda: os.killpg(trainer.process.pid, number)) == 128 + number
    assert "Run the same command to go on" in trainer.log
    assert "Traceback" not in trainer.log
    assert recorded(trainer.folder).status == "stopped"
    assert all(t.rollout.failure.cause == "interrupted" for t in trajectories(trainer.folder))
