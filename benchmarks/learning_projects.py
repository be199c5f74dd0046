"""The agents that learning.py trains, each with its tasks and its scripted teacher."""

import atexit
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from tests.support.hosts import teaching  # noqa: E402

EXAMPLES = HERE.parent / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Project(NamedTuple):
    """`settings` name the agent and its tasks, and none says how to train.

    A teacher's first `short_start` tasks, learned for two epochs, leave about half unsolved.
    """

    name: str
    settings: dict
    environment: dict
    short_start: int = 0


def project(name, target, tasks, max_tokens, environment, short_start=0):
    settings = {
        "model": MODEL,
        "agent.target": target,
        "tasks.train": tasks / "train.jsonl",
        "tasks.validation": tasks / "validation.jsonl",
        "tasks.test": tasks / "test.jsonl",
        "sampling.max_tokens": max_tokens,
        # It only saves time: the default cache does not hold a hundred conversations at once.
        "backend.memory_gb": 8,
    }
    return Project(name, settings, environment, short_start)


def serve(script, *arguments):
    """Starts a teacher that runs until this program ends, and returns its URL."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(teaching(script, *arguments))


def game(folder, name, *arguments, short_start=0):
    """`arguments` are those of the example's make_tasks.py."""
    example, tasks = EXAMPLES / "games", folder / "tasks" / name
    if not (tasks / "train.jsonl").exists():
        tasks.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, example / "make_tasks.py", *arguments, "--folder", tasks]
        subprocess.run(command, check=True)
    environment = {"GAMES_URL": serve(example / "teacher.py", "--folder", tasks, "--port")}
    return project(name, f"{example / 'agent.py'}:player", tasks, 16, environment, short_start)


def calculating(folder):
    return game(folder, "calculating", "arithmetic", "--calculator", short_start=6)


def common_sense(folder):
    return game(folder, "common_sense", "twc", short_start=20)


def support(folder):
    example = EXAMPLES / "support"
    environment = {"SUPPORT_URL": serve(example / "teacher.py")}
    return project("support", f"{example / 'agent.py'}:support", example, 64, environment, 40)


def demo():
    example = EXAMPLES / "calculator"
    calculator = project("demo", f"{example / 'agent.py'}:solve", example, 48, {})
    del calculator.settings["backend.memory_gb"]  # since the demo is timed
    return calculator


def geoquery(data):
    """`data` holds geo.sqlite, and the splits with the columns prompt, sql, gold and table."""
    environment = {
        "GEOQUERY_URL": serve(HERE / "geoquery" / "teacher.py", data),
        "GEOQUERY_DATABASE": str(data / "geo.sqlite"),
    }
    return project("geoquery", f"{HERE / 'geoquery' / 'agent.py'}:analyst", data, 160, environment)


TUNING = {each.__name__: each for each in (calculating, common_sense, support)}
"""The defaults were chosen on these. GeoQuery and the other games only confirm them."""
