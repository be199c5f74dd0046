"""rftkit's runtime against Agent Lightning and rllm-model-gateway, on the same work.

    python benchmarks/gateway.py [speed] [memory] [--rounds 3] [--seconds 3]

Closed-loop clients send 4 KB requests, one rollout each, to a model server that answers at once.
rftkit syncs every turn to disk before it replies. The peers run in their default modes, which
are their fastest and do not. Each round starts every gateway afresh, and medians are reported.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import aiohttp
import gateway_servers as servers
import uvloop

from rftkit.store import Store

LEVELS = (1, 64)
WARM_UP_CALLS = 20


def request_body(seed: int) -> bytes:
    text = " ".join(f"w{n}" for n in random.Random(seed).choices(range(10_000), k=700))[:4000]
    return json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()


BODIES = itertools.cycle([request_body(seed) for seed in range(241)])


async def load(server: servers.Server, workers: int, rollout: Callable[[int], str | None]) -> dict:
    """Keep `workers` calls in flight, each in `rollout(worker)`, until that gives None."""
    latencies = []

    async def work(worker: int) -> None:
        while rollout_id := rollout(worker):
            started = time.perf_counter()
            async with session.post(server.chat_url(rollout_id), data=next(BODIES)) as response:
                await response.read()
            latencies.append(time.perf_counter() - started)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"},
        raise_for_status=True,
    ) as session:
        started, cpu = time.perf_counter(), sum(server.process.cpu_times()[:2])
        await asyncio.gather(*map(work, range(workers)))
        seconds = time.perf_counter() - started
    return {
        "req/s": len(latencies) / seconds,
        "p50 ms": 1000 * statistics.median(latencies),
        "p99 ms": 1000 * sorted(latencies)[int(0.99 * len(latencies))],
        "CPU ms/req": 1000 * (sum(server.process.cpu_times()[:2]) - cpu) / len(latencies),
    }


def for_seconds(seconds: float) -> Callable[[int], str | None]:
    deadline = time.perf_counter() + seconds
    return lambda worker: f"r{worker}" if time.perf_counter() < deadline else None


def for_calls(calls: int, rollouts: int) -> Callable[[int], str | None]:
    ids = (f"r{call % rollouts}" for call in range(calls))
    return lambda worker: next(ids, None)


async def speed(folder: Path, direct: servers.Server, options: argparse.Namespace) -> None:
    servers.install_peers()
    results = defaultdict(list)

    async def measure(server: servers.Server) -> None:
        await load(server, 1, for_calls(WARM_UP_CALLS, 1))
        for level in LEVELS:
            results[server.name, level].append(
                await load(server, level, for_seconds(options.seconds))
            )

    rollouts = [f"r{worker}" for worker in range(max(LEVELS))]
    for round_ in range(options.rounds):
        await measure(direct)
        for start in (servers.lightning, servers.rllm, servers.rftkit):
            place = folder / f"{start.__name__}-{round_}"
            async with start(place, _base_url(direct), rollouts) as server:
                await measure(server)
    _report_speed(
        {
            key: {name: statistics.median(run[name] for run in runs) for name in runs[0]}
            for key, runs in results.items()
        }
    )


def _report_speed(medians: dict) -> None:
    print("| Target | Concurrency |", " | ".join(medians["direct", 1]), "|\n" + "|---" * 6 + "|")
    for (name, level), figures in sorted(medians.items(), key=lambda item: item[0][1]):
        print(f"| {name} | {level} |", " | ".join(f"{v:,.2f}" for v in figures.values()), "|")
    peers = {name for name, _ in medians} - {"direct", "rftkit"}
    rate = {name: medians[name, 64]["req/s"] for name, _ in medians}
    added = {name: medians[name, 1]["p50 ms"] - medians["direct", 1]["p50 ms"] for name in rate}
    times = rate["rftkit"] / max(rate[peer] for peer in peers)
    share = added["rftkit"] / min(added[peer] for peer in peers)
    print(f"\nAt concurrency 64: {times:.1f} times the requests a second of the faster peer.")
    print(f"At concurrency 1: {share:.2f} of the latency that the faster peer adds.\n")


async def memory(folder: Path, direct: servers.Server, options: argparse.Namespace) -> None:
    print("| Requests | Open rollouts | Concurrency | Memory grew, MB | Disk, MB | Turns stored |")
    print("|---" * 6 + "|")
    calls = options.requests
    for rollouts, workers in ((64, 64), (1000, 64), (calls, 64)):
        place = folder / f"memory-{rollouts}"
        async with servers.rftkit(place, _base_url(direct), []) as server:
            await load(server, 1, for_calls(WARM_UP_CALLS, 1))
            before = server.process.memory_info().rss
            await load(server, workers, for_calls(calls, rollouts))
            grown = (server.process.memory_info().rss - before) / 1e6
        disk = sum(path.stat().st_size for path in (place / "run").iterdir()) / 1e6
        with Store.read(place / "run") as store:
            turns = sum(len(store.trajectory(rollout.id).turns) for rollout in store.rollouts())
        stored = turns - WARM_UP_CALLS
        print(f"| {calls:,} | {rollouts:,} | {workers} | {grown:.1f} | {disk:.0f} | {stored:,} |")


def _base_url(server: servers.Server) -> str:
    return server.chat_url("").removesuffix("/chat/completions")


async def main() -> None:
    parts = {"speed": speed, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=parts, help="all, unless some are named")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--requests", type=int, default=50_000)
    options = parser.parse_args()
    # Beside the project, since the system's temporary folder may be in memory.
    servers.PEERS.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=servers.PEERS.parent) as scratch:
        async with servers.upstream(Path(scratch, "upstream")) as direct:
            for name in options.parts or parts:
                await parts[name](Path(scratch), direct, options)


if __name__ == "__main__":
    uvloop.run(main())
