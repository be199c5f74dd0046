"""What overlap gains on long-tailed rollouts, and whether the loop's cost grows with a run.

    python benchmarks/scheduling.py [overlap | load] [--smoke]

The loop, runtime and store are real, and the agent is remote, behind `rftkit worker`. The model
server and the update are scripted. Each run has a new trainer process, and is measured from its
first rollout to its last update, so filling and draining the pipeline count.

overlap  8 groups of 8, concurrency 256, a 1 s update; rollouts take 1 s, but 5% take 10 s.
load     Steps of 1,000 concurrent rollouts of 2 s. The cost is the trainer's CPU time.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from rftkit.config.loading import load_config  # noqa: E402
from rftkit.store import Store  # noqa: E402
from rftkit.training.run import run  # noqa: E402
from tests.support.fake_vllm import FakeVllm  # noqa: E402
from tests.support.hosts import worker  # noqa: E402
from tests.support.training import ScriptedBackend  # noqa: E402


class Measuring(ScriptedBackend):
    """The loop prunes before its first step and after each one."""

    def __init__(self, url, train_seconds):
        super().__init__(SimpleNamespace(url=url), train_seconds=train_seconds)
        self.batches, self.samples = deque(maxlen=0), []

    async def prune(self, keep):
        megabytes = psutil.Process().memory_info().rss / 2**20
        self.samples.append((time.perf_counter(), time.process_time(), megabytes))


def train(model_url, agent, row, train_seconds, table):
    # The trainer's progress would bury the results.
    with tempfile.TemporaryDirectory() as name, Path(os.devnull).open("w") as sys.stderr:
        folder, backend = Path(name), Measuring(model_url, train_seconds)
        (folder / "tasks.jsonl").write_text(json.dumps({"prompt": "word " * 200, **row}))
        tasks = {"train": str(folder / "tasks.jsonl")}
        config = load_config({"model": "scripted", "agent": agent, "tasks": tasks, "train": table})
        summary = asyncio.run(run(config, folder / "run", backend, None))
        with Store.read(folder / "run") as store:
            rollouts = list(store.rollouts())
    sys.stderr = sys.__stderr__
    seconds, cpu, memory = zip(*backend.samples, strict=True)
    changes = sorted(edge for r in rollouts for edge in ((r.started_at, 1), (r.ended_at, -1)))
    started = {r.slot.group for r in rollouts}
    return SimpleNamespace(
        steps_a_minute=60 * len(summary.steps) / (seconds[-1] - seconds[0]),
        dropped=len(started - {r.slot.group for r in rollouts if r.consumed}) / len(started),
        rollouts=len(rollouts),
        failed=sum(r.failure is not None for r in rollouts),
        at_once=max(itertools.accumulate(change for _, change in changes)),
        cost=1000 * (cpu[-1] - cpu[0]) / len(rollouts),
        memory=memory[1:],
    )


def measure(concurrency, row, train_seconds, **table):
    spawn = multiprocessing.get_context("spawn")
    with (
        FakeVllm() as vllm,
        worker("scheduling_agent.py:handler", HERE) as host,
        ProcessPoolExecutor(1, spawn) as trainer,
    ):
        vllm.requests = vllm.headers = vllm.replies = deque(maxlen=0)
        agent = {"target": host.address, "concurrency": concurrency}
        return trainer.submit(train, vllm.url, agent, row, train_seconds, table).result()


def overlap(smoke):
    unit = 0.1 if smoke else 1
    rates = []
    for staleness, steps in ((0, 2), (4, 6)) if smoke else ((0, 5), (4, 30)):
        row = {"usual": unit, "slow": 10 * unit}
        sizes = {"steps": steps, "groups_per_step": 8, "group_size": 8}
        result = measure(256, row, unit, max_staleness=staleness, **sizes)
        rates.append(result.steps_a_minute)
        print(
            f"staleness {staleness}: {result.steps_a_minute:.1f} steps a minute over {steps} "
            f"steps, {result.dropped:.1%} of groups dropped, {result.failed} rollouts failed"
        )
    print(f"ratio: {rates[1] / rates[0]:.2f} (target: at least 3, with under 5% dropped)")


def load(smoke):
    groups = 10 if smoke else 125
    costs = []
    for steps in (1, 3 if smoke else 10):
        sizes = {"steps": steps, "groups_per_step": groups, "group_size": 8}
        result = measure(8 * groups, {"usual": 2, "slow": 2}, 0, **sizes)
        costs.append(result.cost)
        print(
            f"{result.rollouts} rollouts, {result.at_once} at once, {result.failed} failed: "
            f"{result.cost:.2f} ms each; MB after each step: "
            + " ".join(f"{megabytes:.0f}" for megabytes in result.memory)
        )
    print(f"ratio: {costs[1] / costs[0]:.2f} (target: within 20% of 1, with flat memory)")


def main():
    parts = {"overlap": overlap, "load": load}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--smoke", action="store_true", help="too small to mean anything")
    arguments = parser.parse_args()
    for name, part in parts.items():
        if arguments.part in (None, name):
            part(arguments.smoke)


if __name__ == "__main__":
    main()
