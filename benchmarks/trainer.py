"""Seconds a step and peak memory of `rftkit train`, beside TRL's GRPOTrainer on the same work.

    .venv/bin/python benchmarks/trainer.py              both, on the two comparison workloads
    .venv/bin/python benchmarks/trainer.py --scaling    ours, at ten times the batch and context

Ours is timed through the whole product: decorator, HTTP, store, ART and a checkpoint every step.
Memory is the sum of the peak resident sizes of all of a trainer's processes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil
import trainer_work as shared

from rftkit.store import Store

HERE = Path(__file__).resolve().parent
PEER = HERE.parent / ".venv" / "peers" / "trl"


@dataclass
class Result:
    seconds: list[float]
    tokens: int
    gigabytes: float
    folder: Path


def peak_gigabytes(*command: object) -> float:
    """Run a command to its end."""
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([str(part) for part in command], stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for each in (process, *process.children(recursive=True)):
                    peaks[each.pid] = max(peaks.get(each.pid, 0), _high_water_mark(each))
            time.sleep(0.25)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return sum(peaks.values()) / 2**30


def _high_water_mark(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status")
    if status.exists() and "VmHWM:" in (text := status.read_text()):
        return int(text.partition("VmHWM:")[2].split()[0]) * 1024
    return process.memory_info().rss


def ours(name: str, steps: int, folder: Path, memory_gb: float | None = None) -> Result:
    work = shared.WORK[name]
    folder.mkdir()
    rows = [json.dumps({"prompt": prompt}) for prompt in work.prompts(steps)]
    (folder / "tasks.jsonl").write_text("\n".join(rows))
    (folder / "rft.toml").write_text(f"""
        model = "{shared.MODEL}"
        agent.target = {json.dumps(f"{HERE / 'trainer_agent.py'}:respond")}
        tasks.train = "tasks.jsonl"
        sampling.max_tokens = {work.max_tokens}
        backend = {{device = "cpu", dtype = "float32"}}
        [train]
        steps = {steps}
        groups_per_step = {work.groups}
        group_size = {shared.GROUP_SIZE}
        learning_rate = {shared.LEARNING_RATE}
        lora_rank = {shared.LORA_RANK}
        lora_alpha = {shared.LORA_ALPHA}
    """)
    run = folder / "run"
    options = [
        "--run-dir",
        run,
        *(["--set", f"backend.memory_gb={memory_gb}"] if memory_gb else []),
    ]
    gigabytes = peak_gigabytes(sys.executable, "-m", "rftkit", "train", folder, *options)
    with Store.read(run) as store:
        done = store.steps()
    return Result([s.seconds for s in done], sum(s.trained_tokens for s in done), gigabytes, run)


def trl(name: str, steps: int, folder: Path) -> Result:
    gigabytes = peak_gigabytes(PEER / "bin/python", HERE / "trainer_trl.py", name, steps, folder)
    done = json.loads((folder / "steps.json").read_text())
    tokens = sum(step["trained_tokens"] for step in done)
    return Result([step["seconds"] for step in done], tokens, gigabytes, folder)


def install_trl() -> None:
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "-p", sys.executable, PEER], check=True)
    # The constraints give both sides the same torch, transformers and PEFT.
    packages = ["trl==1.20.0", "peft", "-c", HERE.parent / "constraints.txt"]
    subprocess.run([*uv, "pip", "install", "-p", PEER, *packages], check=True)


def report(work: str, trainer: str, result: Result) -> None:
    each = ", ".join(f"{seconds:.1f}" for seconds in result.seconds)
    print(
        f"{work}, {trainer}: {fmean(result.seconds):.2f} s a step ({each}), "
        f"{result.tokens} tokens trained, peak {result.gigabytes:.2f} GiB",
        flush=True,
    )


def compare(work: str, steps: int, rounds: int, scratch: Path) -> Result:
    """Our run in the median round. A shared host's speed drifts, so one round could mislead."""
    done = []
    for round_ in range(rounds):
        mine = ours(work, steps, scratch / f"{work}-{round_}")
        report(work, "rftkit", mine)
        peer = trl(work, steps, scratch / f"{work}-{round_}-trl")
        report(work, "TRL", peer)
        done.append((sum(peer.seconds) / sum(mine.seconds), mine, peer))
    each = ", ".join(f"{ratio:.1f}" for ratio, *_ in done)
    ratio, mine, peer = sorted(done, key=lambda round_: round_[0])[(rounds - 1) // 2]
    memory = mine.gigabytes / peer.gigabytes
    print(f"{work}: {ratio:.1f} times TRL's speed ({each}), in {memory:.2f} of its memory\n")
    return mine


def report_floor(results: dict[str, Result]) -> None:
    import trainer_floor  # only now: torch's threads must not compete with the trainers

    rate = trainer_floor.gigaflops_a_second()
    print(f"This machine multiplies at {rate:.0f} GFLOP/s at best.")
    for work, result in results.items():
        with Store.read(result.folder) as store:
            steps = store.steps()
            passes = [trainer_floor.gigaflops_needed(store, s.step, shared.MODEL) for s in steps]
        forward, backward = map(fmean, zip(*passes, strict=True))
        needed = forward + backward
        collect, train = (
            fmean(s.metrics[f"{p}_seconds"] for s in steps) for p in ("collect", "train")
        )
        print(
            f"{work}: {needed:.0f} GFLOP a step ({forward:.0f} forward), "
            f"a floor of {needed / rate:.2f} s, "
            f"{needed / rate / fmean(result.seconds):.0%} reached; "
            f"{collect:.2f} s collecting, {train:.2f} s training"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work", nargs="*", help=f"any of {', '.join(shared.WORK)}")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, default=3, help="the median ratio counts")
    parser.add_argument("--scaling", action="store_true", help="leave TRL out")
    parser.add_argument("--memory-gb", type=float, help="with --scaling: backend.memory_gb")
    options = parser.parse_args()
    if options.memory_gb and not options.scaling:
        parser.error("--memory-gb needs --scaling: beside TRL, the default budget is used")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    scaling = ["tool-calls", "batch-x10", "context", "context-x10"]
    works = options.work or (scaling if options.scaling else ["tool-calls", "free-text"])
    steps = options.steps or (1 if options.scaling else 5)
    if not options.scaling:
        install_trl()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for work in works:
            if options.scaling:
                results[work] = ours(work, steps, Path(scratch, work), options.memory_gb)
                report(work, "rftkit", results[work])
            else:
                results[work] = compare(work, steps, options.rounds, Path(scratch))
        report_floor(results)


if __name__ == "__main__":
    main()
