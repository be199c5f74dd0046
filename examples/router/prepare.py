"""Makes a router to train from any CSV with the columns `text` and `category`."""

import argparse
import csv
import json
import random
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from rftkit.errors import UsageError

HELD_OUT = 0.2


def rows_of(source):
    """As training would read them, whatever the file's separator and encoding."""
    show = [sys.executable, "-m", "rftkit", "tasks", "show", "--prompt-column", "text", source]
    shown = subprocess.run(show, stdout=subprocess.PIPE)
    if shown.returncode:  # It has said what is wrong.
        sys.exit(shown.returncode)
    rows = map(json.loads, shown.stdout.splitlines())
    return [{name.strip().lower(): cell for name, cell in row.items()} for row in rows]


def texts_by_team(source, wanted):
    rows = rows_of(source)
    if "category" not in rows[0]:
        raise UsageError(f"{source} needs a column named category, beside text.")
    categories = sorted({row["category"] for row in rows})
    teams = {c: team or c for c, _, team in (w.partition("=") for w in wanted or categories)}
    texts, seen = defaultdict(list), set()
    for row in rows:
        # A repeated message could otherwise be both trained on and held out.
        if row["category"] in teams and (key := row["text"].strip().lower()) not in seen:
            seen.add(key)
            texts[teams[row["category"]]].append(row["text"].strip())
    for category, team in teams.items():
        if len(texts[team]) < 3:
            raise UsageError(f"{source} has fewer than 3 messages in the category {category!r}.")
    return {team: texts[team] for team in teams.values()}


def prepare(source, folder, wanted):
    files, rng = defaultdict(list), random.Random(0)
    for team, texts in texts_by_team(source, wanted).items():
        rows = [(text, team) for text in rng.sample(texts, len(texts))]
        held_out = max(1, round(HELD_OUT * len(rows)))
        files["validation.csv"] += rows[:held_out]
        files["teams.csv"].append(rows[held_out])
        files["train.csv"] += rows[held_out + 1 :]
    if folder.exists() and any(folder.iterdir()):
        raise UsageError(f"{folder} is not empty. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        with (folder / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([("text", "category"), *rows])
    for name in ("agent.py", "rft.toml"):
        shutil.copy(Path(__file__).with_name(name), folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv")
    parser.add_argument("folder", type=Path, help="a new folder for the agent, config and tasks")
    parser.add_argument("categories", nargs="*", metavar="CATEGORY[=TEAM]", help="default: all")
    arguments = parser.parse_args()
    try:
        prepare(arguments.csv, arguments.folder, arguments.categories)
    except UsageError as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Now run: rftkit train {arguments.folder}")
