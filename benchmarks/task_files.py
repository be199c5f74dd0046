"""Time to load task files of growing size, beside Hugging Face `datasets` on the same files.

    python benchmarks/task_files.py [--rows 1000000] [--no-peer]

Each load runs in a new process and is timed in CPU seconds, without its imports. Both readers end
with a list of Python rows; ours has also checked each row and given it an id. Loading is linear
if the time per row stays level as the file grows.
"""

import argparse
import asyncio
import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PEER = Path(__file__).resolve().parent.parent / ".venv" / "peers" / "datasets"
FORMATS = ("jsonl", "json", "csv", "parquet")


def write(path, count):
    rows = [
        {"prompt": f"A shop has {n} apples, and sells {n % 97}. How many are left?", "id": f"t{n}"}
        for n in range(count)
    ]
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        elif path.suffix == ".json":
            json.dump(rows, file, indent=1)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def rftkit_loader(path):
    import pyarrow.parquet  # noqa: F401  (imports are not timed)

    from rftkit.tasks import TaskSettings, load_tasks

    settings, folder = TaskSettings(train=path.name), path.parent
    return lambda: asyncio.run(load_tasks(settings, root=folder, run_dir=folder, seed=0)).train


def datasets_loader(path):
    from datasets import Dataset

    read = getattr(Dataset, "from_" + path.suffix[1:].replace("jsonl", "json"))
    return lambda: read(str(path), cache_dir=str(path.parent / "cache")).to_list()


def measure_here(reader, path):
    load = {"rftkit": rftkit_loader, "datasets": datasets_loader}[reader](path)
    started = time.process_time()
    rows = load()
    seconds = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([len(rows), seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)]))


def run_self(python, *arguments):
    quiet = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
    return subprocess.check_output([python, __file__, *map(str, arguments)], env=os.environ | quiet)


def measure(python, reader, path, count):
    loaded, seconds, megabytes = json.loads(run_self(python, "--measure", reader, path))
    if loaded != count:
        sys.exit(f"{reader} read {loaded} of {count} rows from {path.name}")
    return seconds, megabytes


def install_peer():
    python, uv = PEER / "bin" / "python", [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, PEER], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, "datasets"], check=True)
    return python


def compare(most, peer):
    print("| Format | Rows | CPU s | µs a row | Peak MB | datasets CPU s | Time ratio |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for suffix in FORMATS:
        for count in (most // 10, most // 2, most):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / f"tasks.{suffix}"
                # A child starts with its parent's peak memory, so this process must stay small.
                run_self(sys.executable, "--rows", count, "--write", path)
                ours, megabytes = measure(sys.executable, "rftkit", path, count)
                theirs = peer and measure(peer, "datasets", path, count)[0]
            beside = f"{theirs:.2f} | {ours / theirs:.1f}" if theirs else "|"
            figures = f"{ours:.2f} | {ours / count * 1e6:.1f} | {megabytes:.0f} | {beside}"
            print(f"| {suffix} | {count:,} | {figures} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure_here(options.measure[0], Path(options.measure[1]))
    elif options.write:
        write(options.write, options.rows)
    else:
        compare(options.rows, None if options.no_peer else install_peer())
