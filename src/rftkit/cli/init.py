"""`rftkit init`: a small project that learns, to be edited into your own."""

import os
import shlex
import sys
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rftkit.errors import UsageError

_STARTER = Path(__file__).with_name("starter")


class Framework(str, Enum):
    OPENAI = "openai"
    STRANDS = "strands"


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="Where to write. It is made if need be.")
    ] = Path(),
    framework: Annotated[
        Framework, typer.Option(help="What the agent calls its model with.")
    ] = Framework.OPENAI,
) -> None:
    """Write a starter agent, tasks and config, which train on a CPU with no key."""
    from importlib.util import find_spec

    sources = {
        folder / "agent.py": f"{framework.value}.py.tmpl",
        folder / "tasks.csv": "tasks.csv",
        folder / "rft.toml": "rft.toml",
    }
    if taken := [str(path) for path in sources if os.path.lexists(path)]:
        raise UsageError(
            f"Nothing was written, because it would overwrite {', '.join(taken)}. "
            "Name a new folder, as in: rftkit init my-agent"
        )
    _write(folder, sources)
    print(*sources, sep="\n", flush=True)
    steps = [f"rftkit train {shlex.quote(str(folder))}"]
    if not find_spec(framework.value):
        steps.insert(0, f"pip install 'rftkit[train,{framework.value}]'")
    print("Next:", *steps, sep="\n  ", file=sys.stderr)


def _write(folder: Path, sources: dict[Path, str]) -> None:
    """All of the files or none, so that the same command can be tried again."""
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, source in sources.items():
            with path.open("xb") as file:
                written.append(path)
                file.write((_STARTER / source).read_bytes())
    except OSError as error:
        for path in written:
            path.unlink()
        raise UsageError(f"Could not write in {folder}: {error.strerror}.") from None
