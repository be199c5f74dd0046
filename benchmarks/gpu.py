"""Everything that needs a GPU to be shown, on random weights at real shapes, in under 10 minutes.

    python benchmarks/gpu.py                     every stage
    python benchmarks/gpu.py --stage sampling    one of them
    python benchmarks/gpu.py --dry-run           tiny shapes on the CPU, to show that it all runs

It needs `rftkit[train]` and TRL, and no network or weights. Each stage is a process of its own,
and each result is written as soon as it is known, so a crash or a time-out loses nothing else.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from rftkit.backends.environment import TUNING

# Each stage's function, and its seconds. What one leaves unused goes to those after it.
STAGES = {
    "card": ("gpu_card:describe", 50),
    "planning": ("gpu_sampling:planning", 15),
    "parity": ("gpu_learning:parity", 50),
    "sampling": ("gpu_sampling:speed", 70),
    "memory": ("gpu_learning:memory", 80),
    "train": ("gpu_training:learn_and_resume", 105),
    "sizing": ("gpu_training:sized_updates", 60),
    "warm-start": ("gpu_training:warm_start", 55),
    "trl": ("gpu_training:beside_trl", 100),
}
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def write(output, stage, **result):
    shown = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in result.items()}
    with output.open("a") as file:
        print(json.dumps({"stage": stage, **shown}), file=file)
    print(f"{stage}: {', '.join(f'{k} {v}' for k, v in shown.items())}", flush=True)


def run_here(options):
    from gpu_card import Card

    (stage,), sys.stdout = options.stage, sys.stderr
    module, _, function = STAGES[stage][0].partition(":")
    passed = True
    for result in getattr(import_module(module), function)(Card(options.dry_run), options.scratch):
        write(options.output, stage, **result)
        passed &= result.get("passed", True)
    return passed


def run_apart(stage, seconds, options, scratch):
    """Says how it ended: "passed", or what went wrong."""
    command = [sys.executable, __file__, "--stage", stage, "--scratch", scratch]
    command += ["--output", options.output, *["--dry-run"] * options.dry_run]
    process = subprocess.Popen(command, env=TUNING | os.environ | _OFFLINE, start_new_session=True)
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):  # with a trainer that it may have started
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"failed with status {status}" if status else "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stage", action="append", choices=STAGES, help="may be repeated")
    parser.add_argument("--dry-run", action="store_true", help="tiny shapes, and no GPU")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("runs/gpu.jsonl"),
        help="results are added to it, as JSON Lines (default: %(default)s)",
    )
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch:
        return run_here(options)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    stages, endings = options.stage or list(STAGES), []
    # Stages that were left out give theirs to the rest.
    deadline = time.monotonic() + sum(s for name, (_, s) in STAGES.items() if name not in stages)
    with tempfile.TemporaryDirectory(prefix="rftkit-gpu-") as scratch:
        for stage in stages:
            started, deadline = time.monotonic(), deadline + STAGES[stage][1]
            # A dry run may share two cores with other tests, and its times mean nothing.
            seconds = 600 if options.dry_run else deadline - started
            endings.append(run_apart(stage, seconds, options, scratch))
            write(options.output, stage, ended=endings[-1], seconds=time.monotonic() - started)
            if stage == "card" and endings[-1].startswith("failed"):  # there is none
                break
    print(f"The results are in {options.output}.")
    return set(endings) == {"passed"}


if __name__ == "__main__":
    sys.exit(not main())
