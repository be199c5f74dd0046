"""What rollouts of 10 and 100 turns cost: in memory on the way to the update, and `stop` in time.

    python benchmarks/long_rollouts.py

A turn is 303 tokens of a tool's result and 100 sampled ones. The model has random weights.
"""

import asyncio
import gc
import pickle
import random
import tempfile
import time
import tracemalloc
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import gpu_models

from rftkit.backends import BackendSettings, LearnerSettings
from rftkit.backends.embedded import driver as embedded
from rftkit.backends.embedded.learning.batch import TokenBatch
from rftkit.backends.embedded.learning.tree_backprop import _Tree
from rftkit.backends.embedded.model.devices import find_device
from rftkit.records import Member, RolloutRecord, Status, Turn
from rftkit.store import Store

RESULT_TOKENS, REPLY_TOKENS, ROLLOUTS = 303, 100, 4
ROUNDS = {10: 9, 100: 1}
SETTINGS = BackendSettings(device="cpu")


async def recorded(store, name, turns, **request):
    rng, recorder, messages, prompt = random.Random(name), store.recorder(), [], []
    name += "".join(request)
    await recorder.add_rollout(
        RolloutRecord(name, None, 0, Status.READY, None, None, False, 0, 0), None
    )
    for number in range(1, turns + 1):
        result, reply = (
            rng.choices(range(4, 2048), k=n) for n in (RESULT_TOKENS, REPLY_TOKENS - 1)
        )
        said = {"role": "assistant", "content": " ".join(map(gpu_models.word, reply))}
        messages.append({"role": "user", "content": " ".join(map(gpu_models.word, result))})
        prompt += result
        choice = {"message": said, "finish_reason": "stop", "stop_reason": None}
        turn = Turn(
            {"model": "policy@0", "messages": messages, **request},
            {"id": f"{name}-{number}", "choices": [choice]},
            prompt,
            [*reply, 0],
            [-rng.uniform(7, 8) for _ in range(REPLY_TOKENS)],
            *(0, 0.0, 0.0),
        )
        await recorder.add_turn(name, number, turn, b"")
        messages.append(said)
        prompt += turn.token_ids
    return name


def traced(work):
    """What `work` returns, the bytes that it holds, and the most that it held."""
    gc.collect()
    tracemalloc.start()
    result = work()
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return result, held, peak


def as_group(store, names):
    return [Member(store.trajectory(name).turns, n) for n, name in enumerate(names)]


async def memory(store, turns):
    names = [await recorded(store, f"{turns}-{n}", turns) for n in range(ROLLOUTS)]
    group, held, peak = traced(lambda: as_group(store, names))
    by_turn = [[Member([each.turns[n]], each.reward) for each in group] for n in range(turns)]

    def in_the_learner(groups):
        batch = TokenBatch(
            pickle.loads(pickle.dumps(groups)),
            None,
            SimpleNamespace(matcher=lambda request, prompt: None),
        )
        return sum(1 for _ in _Tree.of(batch.examples).chunks(240))

    return {
        "held by the trainer": held,
        "its peak while reading": peak,
        "sent to the learner": len(pickle.dumps(group)),
        "the learner's batch, at its peak": traced(lambda: in_the_learner([group]))[2],
        "the same with per-turn advantages": traced(lambda: in_the_learner(by_turn))[2],
    }


async def cost_of_stop(store, scratch, turns):
    model = gpu_models.saved("tiny", find_device(SETTINGS), scratch)
    settings = SETTINGS.model_copy(update={"max_context": 403 * turns})
    backend = embedded.create(str(model), settings, LearnerSettings(), scratch / f"run-{turns}")
    groups = []
    for request in ({}, {"stop": ["Observation:"]}):
        names = [await recorded(store, f"stop-{turns}-{n}", turns, **request) for n in range(2)]
        groups.append(as_group(store, names))
    await backend.start()
    times = [[], []]
    for round_ in range(ROUNDS[turns]):
        for side in (0, 1) if round_ % 2 else (1, 0):
            started = time.perf_counter()
            await backend.train([groups[side]], 1e-6)
            times[side].append(time.perf_counter() - started)
    await backend.close()
    return [median(each) for each in times]


async def main():
    with tempfile.TemporaryDirectory() as name, Store.open(Path(name, "store")) as store:
        short, long = await memory(store, 10), await memory(store, 100)
        for what in short:
            sizes = (f"{each[what] / ROLLOUTS / 1e6:.2f}" for each in (short, long))
            print(
                f"{what}: {' and '.join(sizes)} MB a rollout, {long[what] / short[what]:.1f} times"
            )
        for turns in (10, 100):
            plain, stopped = await cost_of_stop(store, Path(name), turns)
            print(
                f"update of {turns} turns: {plain:.2f} s, and with `stop` {stopped:.2f} s, "
                f"{stopped / plain:.2f} times",
                flush=True,
            )


if __name__ == "__main__":
    asyncio.run(main())
