"""Time and peak memory on a large source: `transcripts summary`, and the way to the first update.

    .venv/bin/python benchmarks/transcripts.py [--calls 10000 100000] [--form lines]

Each call has six turns and a system prompt of 6 KB, and one in ten is rated. The way to the first
update is `rftkit train` with a warm start and default settings, up to the line that it prints just
before it trains.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rftkit.sdk.capture.record import Capture
from rftkit.sdk.capture.storage import CALL, FEEDBACK, name_of

TURNS = 6
SYSTEM = " ".join(f"Rule {n}: an order over {7 * n} euros needs approval." for n in range(124))
AGENT = """
from rftkit import rft_handler

@rft_handler
def agent(payload):
    return dict(reward=1)
"""
CONFIG = """
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
agent.target = "agent.py:agent"
tasks.train = "tasks.csv"
train.steps = 0
"""


def conversation(dice):
    messages = [{"role": "system", "content": SYSTEM}]
    for _ in range(TURNS):
        order = dice.randrange(10**6)
        asked = f"Order {order} came with {dice.randrange(9)} broken lamps. What happens now?"
        reply = f"I am sorry about order {order}. It is refunded as soon as that is approved."
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": reply}]
    return messages


def write_captured(folder, count):
    """In the format of 0.2.0, which every later release reads too."""
    dice = random.Random(0)
    for number in range(count):
        messages = conversation(dice)
        calls = [
            {
                "api": "chat",
                "model": "large",
                "served_by": "large",
                "id": "",
                "request": {"messages": messages[:at]},
                "reply": [messages[at]],
                "cut_off": False,
            }
            for at in range(2, len(messages), 2)
        ]
        capture = Capture()
        path = Path(name_of(str(folder), capture.id, CALL))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(capture.record(calls) | {"rftkit_capture": 1}))
        if number % 10 == 0:
            path.with_suffix(FEEDBACK).write_text(json.dumps({"reward": dice.randrange(2)}))


def write_lines(folder, count):
    dice = random.Random(0)
    folder.mkdir()
    with (folder / "logs.jsonl").open("w") as file:
        for number in range(count):
            reward = dice.randrange(2) if number % 10 == 0 else None
            row = {"messages": conversation(dice), "model": "large", "reward": reward}
            file.write(json.dumps(row) + "\n")


class Meter:
    """Watches a command's processes. The model's own process counts towards CPU time alone."""

    def __init__(self, pid):
        self._process = psutil.Process(pid)
        self._cpu = {}
        self.peak_mb = 0

    def look(self):
        with suppress(psutil.Error, OSError, IndexError):
            status = Path(f"/proc/{self._process.pid}/status").read_text()
            self.peak_mb = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            for each in (self._process, *self._process.children(recursive=True)):
                self._cpu[each.pid] = sum(each.cpu_times()[:2])

    def watch(self, ended):
        while not ended.wait(0.05):
            self.look()

    @property
    def cpu_seconds(self):
        return sum(self._cpu.values())


def measure(words, folder, until=None):
    """A table's cells for one command, which is stopped at the line that begins with `until`."""
    command = [sys.executable, "-m", "rftkit", *words]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started = time.perf_counter()
    ended = threading.Event()
    with subprocess.Popen(command, cwd=folder, **streams) as process:
        meter = Meter(process.pid)
        watcher = threading.Thread(target=meter.watch, args=[ended])
        watcher.start()
        is_reached = False
        for line in process.stdout:
            print(f"{time.perf_counter() - started:6.1f} s  {line}", end="", file=sys.stderr)
            if until and line.startswith(until):
                is_reached = True
                break
        seconds = time.perf_counter() - started
        ended.set()
        watcher.join()
        meter.look()
        if is_reached:
            process.send_signal(signal.SIGTERM)
        process.communicate()
    if not (is_reached if until else process.returncode == 0):
        sys.exit(f"rftkit {' '.join(words)} failed.")
    return f"{seconds:.0f} | {meter.cpu_seconds:.0f} | {meter.peak_mb:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--form", choices=["captured", "lines"], default="captured")
    options = parser.parse_args()
    write = write_captured if options.form == "captured" else write_lines
    print("| Calls | Command | Seconds | CPU seconds | Peak MB |")
    for count in options.calls:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write(folder / "source", count)
            (folder / "agent.py").write_text(AGENT)
            (folder / "tasks.csv").write_text("prompt\nHello\n")
            (folder / "rft.toml").write_text(f'{CONFIG}warm_start.transcripts = "source"\n')
            cells = measure(["transcripts", "summary", "source"], folder)
            print(f"| {count:,} | `summary` | {cells} |", flush=True)
            cells = measure(["train", "rft.toml", "--no-ui"], folder, until="Warm start on")
            print(f"| {count:,} | To the first update | {cells} |", flush=True)


if __name__ == "__main__":
    main()
