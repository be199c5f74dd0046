"""The starter project that `rftkit init` writes: an agent, tasks and a config that learn."""

import os
from pathlib import Path

from rftkit.errors import UsageError


def write_starter(folder: Path, framework: str) -> list[Path]:
    """Write all of the files or none, so that the same command can be tried again."""
    sources = {
        folder / "agent.py": f"{framework}.py.tmpl",
        folder / "tasks.csv": "tasks.csv",
        folder / "test.csv": "test.csv",
        folder / "rft.toml": "rft.toml",
    }
    if taken := [str(path) for path in sources if os.path.lexists(path)]:
        raise UsageError(
            f"Nothing was written, because it would overwrite {', '.join(taken)}. "
            "Name a new folder, as in: rftkit init my-agent"
        )
    written = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, source in sources.items():
            with path.open("xb") as file:
                written.append(path)
                file.write(Path(__file__).with_name(source).read_bytes())
    except OSError as error:
        for path in written:
            path.unlink()
        raise UsageError(f"Could not write in {folder}: {error.strerror}.") from None
    return written
