"""How fast the dashboard answers on a run of 100,000 rollouts, and what it costs training.

    python benchmarks/dashboard.py [--smoke]

The run is synthetic, and written through the real store: each rollout has two turns, with 400 and
500 prompt tokens and 60 sampled ones. Needs Chromium.

pages     From the change of address until Chromium has drawn the page. The slowest of three.
training  The real loop goes on with that run, over a scripted model, so its steps are all CPU time
          in the trainer. In turn nobody browses, or a client asks for every page and search from
          the dashboard that `rftkit train` serves: first one a second, then without a pause.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import random
import string
import sys
import tempfile
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil
from tokenizers import Tokenizer, decoders, models

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rftkit.records import Credit, Eval, RolloutRecord, Slot, Status, Step, Task, Turn
from rftkit.store import Store
from rftkit.training.run import run
from rftkit.ui.launch import listen, on_demand
from tests.support.fake_vllm import FakeVllm
from tests.support.training import ScriptedBackend, config_for, varied
from tests.ui.support import ask, chromium, dashboard, get

GROUPS = SIZE = 8
TASKS, VALIDATION_TASKS, VALIDATE_EVERY = 200, 100, 10
METRICS = ("loss", "entropy", "importance_ratio", "kl", "collect_seconds", "train_seconds")
DRAW = """address => new Promise(done => {
    const began = performance.now();
    const painted = () => setTimeout(() => done(performance.now() - began));
    addEventListener("drawn", () => requestAnimationFrame(painted), {once: true});
    location.hash = address;
})"""

chance = random.Random(0)
WORDS = sorted({"".join(chance.choices(string.ascii_lowercase, k=5)) for _ in range(5000)})

PAUSES = {"nobody browsing": 0.1, "a page every second": 1, "pages without a pause": 0}


def two_turns():
    messages, ids, turns = [], [], []
    for asked in (400, 40):
        new, sampled = (chance.choices(range(len(WORDS)), k=count) for count in (asked, 60))
        question, answer = (" ".join(WORDS[id_] for id_ in each) for each in (new, sampled))
        messages, ids = [*messages, {"role": "user", "content": question}], ids + new
        reply = {"role": "assistant", "content": answer}
        response = {"id": "reply", "choices": [{"message": reply, "finish_reason": "stop"}]}
        logprobs = [-chance.expovariate(2) for _ in sampled]
        turns.append(Turn({"messages": messages}, response, ids, sampled, logprobs, 0, 0, 1))
        messages, ids = [*messages, reply], ids + sampled
    return turns


async def write_run(folder, at_least):
    """Returns the number of steps."""
    turns = [two_turns() for _ in range(TASKS)]
    prompts = [each[0].request["messages"][0]["content"] for each in turns]

    async def add(split, step, group, index):
        slot = Slot(str(group % TASKS), split, step, group, index)
        id_ = f"{chance.getrandbits(64):016x}"
        rollout = RolloutRecord(
            id_, slot, step, Status.REWARD_RECEIVED, [chance.random()], None, 0, 0, 1
        )
        recorder.add_rollout(replace(rollout, status=Status.PENDING), bytes(32))
        for number, turn in enumerate(turns[group % TASKS], 1):
            await recorder.add_turn(id_, number, turn, bytes(16))
        await recorder.update_rollout(rollout, {}, [])
        return id_

    async def add_step(step):
        groups = range((step - 1) * GROUPS, step * GROUPS)
        ids = await asyncio.gather(*(add("train", step, g, n) for g in groups for n in range(SIZE)))
        metrics = {name: chance.random() for name in METRICS}
        outcomes = dict.fromkeys(groups, "trained")
        record = Step(step, step, chance.random(), 1, 7680, outcomes, {}, metrics)
        await store.add_step(record, {id_: Credit(chance.random(), chance.gauss()) for id_ in ids})

    with Store.open(folder) as store:
        recorder, step = store.recorder(), 0
        await store.add_tasks(Task(str(n), {"prompt": prompt}) for n, prompt in enumerate(prompts))
        while True:
            await asyncio.gather(*(add("validation", step, n, 0) for n in range(VALIDATION_TASKS)))
            await store.add_eval(Eval(step, step, chance.random(), 0.5, VALIDATION_TASKS))
            if store.queries().rollout_count() >= at_least:
                break
            await asyncio.gather(*(add_step(step + n + 1) for n in range(VALIDATE_EVERY)))
            step += VALIDATE_EVERY
        await store.set_run(status="completed", config={"model": "synthetic"})
    tokenizer = Tokenizer(models.WordLevel({f"▁{w}": n for n, w in enumerate(WORDS)}, "▁"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return step


def pages_of(url, steps):
    """By name: the address after the run's, and the request that is made for it."""
    step, group = steps // 2, steps * GROUPS // 2
    id_ = ask(url, "group", run="run", group=group)["rollouts"][0]["id"]
    searches = {
        "rollouts": "",
        "rollouts by reward": "order=lowest&min=0.1",
        "rollouts by cause": "outcome=timeout",
        "search, rare word": f"q={WORDS[0]}",
        "search, no match": "q=no+such+words",
        "search by reward": "q=no+such+words&order=highest",
    }
    return {
        "overview": ("", "overview?"),
        "steps": ("steps", "steps?"),
        "step": (f"step/{step}", f"step?step={step}"),
        "group": (f"group/{group}", f"group?group={group}"),
        "rollout": (f"rollout/{id_}", f"rollout?id={id_}"),
        "turn": (f"rollout/{id_}/turn/2", f"turn?id={id_}&turn=2"),
        "validation": ("validation", "validation?"),
        "validation task": ("validation/7", "task?number=7"),
        **{name: (f"rollouts?{query}",) * 2 for name, query in searches.items()},
    }


def time_pages(folder, steps):
    with dashboard(folder) as url, chromium() as browser:
        pages, page = pages_of(url, steps), browser.new_page()
        page.goto(f"{url}/#/compare")
        page.wait_for_selector("h1")
        addresses = {"runs": "/", "two runs overlaid": "/compare?run=run&run=run"}
        addresses |= {name: f"/run/run/{address}" for name, (address, _) in pages.items()}
        slowest = dict.fromkeys(addresses, 0)
        for _, (name, address) in itertools.product(range(3), addresses.items()):
            slowest[name] = max(slowest[name], page.evaluate(DRAW, address))
            assert not page.locator(".notice").count(), page.inner_text("main")
        for name, milliseconds in slowest.items():
            print(f"{name:20}{milliseconds:6.0f} ms")
        print(f"slowest page: {max(slowest.values()):.0f} ms (target: under 1000)")
        began = time.perf_counter()
        page.evaluate(DRAW, "/run/run/rollouts?q=none+at+all")
        page.get_by_text("0 found, all").wait_for(timeout=600_000)
        print(f"a search to the end of the run: {time.perf_counter() - began:.1f} s")
    return [request for _, request in pages.values()]


def train(folder, steps, port):
    async def main():
        table = {"steps": 10**6, "groups_per_step": GROUPS, "group_size": SIZE}
        config = config_for(folder.parent, ["word " * 200], train=table)
        with FakeVllm() as vllm:
            backend = ScriptedBackend(vllm, steps)
            vllm.requests = vllm.headers = vllm.replies = backend.batches = deque(maxlen=0)
            async with on_demand(folder, port):
                await run(config, folder, backend, varied())

    with Path(os.devnull).open("w") as sys.stderr:  # the trainer's progress would bury the results
        asyncio.run(main())


def time_training(folder, steps, requests, spells, seconds):
    with listen("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    trainer = multiprocessing.get_context("spawn").Process(target=train, args=(folder, steps, port))
    upcoming, answers, spans = itertools.cycle(requests), [], {pace: [] for pace in PAUSES}

    def browse():
        began = time.perf_counter()
        reply = get(f"http://127.0.0.1:{port}/api/{next(upcoming)}&run=run")
        assert reply.status == 200, reply.data
        answers.append(time.perf_counter() - began)

    trainer.start()
    try:
        with Store.read(folder) as store:
            latest = store.queries().last_step
            while latest() < steps + 2:
                assert trainer.is_alive()
                time.sleep(0.1)
            for pace in [*PAUSES] * spells:
                first, end = latest(), time.monotonic() + seconds
                while time.monotonic() < end or latest() < first + 2:
                    assert trainer.is_alive()
                    if pace != "nobody browsing":
                        browse()
                    time.sleep(PAUSES[pace])
                spans[pace] += range(first + 2, latest() + 1)
            taken = {step.step: step.seconds for step in store.steps()}
        children = psutil.Process(trainer.pid).children()
        megabytes = sum(child.memory_info().rss for child in children) / 2**20
    finally:
        trainer.kill()
        trainer.join()
    typical = {pace: median(taken[step] for step in spans[pace]) for pace in PAUSES}
    for pace, step_seconds in typical.items():
        ratio = step_seconds / typical["nobody browsing"]
        print(f"{pace}: {step_seconds:.3f} s a step ({ratio:.2f}), median of {len(spans[pace])}")
    print(f"first answer, which starts the dashboard: {1000 * answers[0]:.0f} ms")
    print(f"slowest of {len(answers) - 1} later answers: {1000 * max(answers[1:]):.0f} ms")
    print(f"the dashboard's process: {megabytes:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--smoke", action="store_true", help="too small to mean anything")
    smoke = parser.parse_args().smoke
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "run")
        steps = asyncio.run(write_run(folder, 500 if smoke else 100_000))
        with Store.read(folder) as store:
            megabytes = (folder / "store.db").stat().st_size / 2**20
            print(f"{store.queries().rollout_count()} rollouts, {steps} steps, {megabytes:.0f} MB")
        requests = time_pages(folder, steps)
        time_training(folder, steps, requests, *((1, 2) if smoke else (20, 5)))


if __name__ == "__main__":
    main()
