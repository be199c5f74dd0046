"""Runs `rftkit train` for learning.py, and keeps each result so that nothing is run twice."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from rftkit.store import Store


class Validation(NamedTuple):
    """`rollouts` counts those of training before it. Only a game has a `score`."""

    rollouts: int
    success: float
    score: float | None
    warm_started: bool


class Result(NamedTuple):
    folder: Path
    validations: list[Validation]
    teacher_tasks: int
    seconds: float

    @property
    def rollouts(self):
        return self.validations[-1].rollouts


class Runs:
    """A run's seconds are processor time, so that runs can share a machine.

    One that was interrupted goes on, and its seconds are then only those of the rest.
    """

    def __init__(self, folder, threads):
        self.folder = folder
        self._speed = {"backend.threads": threads} if threads else {}

    def train(self, project, name, settings):
        run_dir = self.folder / project.name / name
        timing = run_dir.with_name(f"{name}.seconds")
        if not timing.exists():
            run_dir.parent.mkdir(parents=True, exist_ok=True)
            config = run_dir.with_name(f"{name}.toml")
            lines = (project.settings | self._speed | settings).items()
            config.write_text("".join(f"{k} = {json.dumps(v, default=str)}\n" for k, v in lines))
            command = [sys.executable, "-m", "rftkit", "train", config, "--run-dir", run_dir]
            started, environment = _seconds_of_children(), os.environ | project.environment
            subprocess.run([*command, "--no-ui"], check=True, stdout=sys.stderr, env=environment)
            timing.write_text(str(_seconds_of_children() - started))
        return result_of(run_dir, float(timing.read_text()))

    def gate(self, project, run, *flags):
        """Prints the run's gate. Its exit status is the verdict, so it is not checked."""
        config = run.folder.with_name(f"{run.folder.name}.toml")
        command = [sys.executable, "-m", "rftkit", "eval", config, "--run-dir", run.folder, *flags]
        subprocess.run(command, env=os.environ | project.environment)

    def test(self, project, run, which="best"):
        """One of a run's checkpoints on the test tasks, which no run has seen."""
        adapter = (run.folder / which).resolve()
        own = dict(project.settings)
        own["tasks.validation"] = own.pop("tasks.test")
        name = f"{run.folder.name}-test-{adapter.name}"
        settings = {"train.init_adapter": adapter, "train.steps": 0}
        return self.train(project._replace(settings=own), name, settings).validations[0]


def _seconds_of_children():
    times = os.times()
    return times.children_user + times.children_system


def result_of(run_dir, seconds):
    with Store.read(run_dir) as store:
        steps = [each.slot.step for each in store.rollouts(split="train")]
        validations = [
            Validation(
                sum(step <= each.step for step in steps),
                each.pass_at_1,
                each.metrics.get("agent/score"),
                each.warm_started,
            )
            for each in store.evals()
        ]
        return Result(run_dir, validations, store.run().get("teacher", {}).get("tasks", 0), seconds)
