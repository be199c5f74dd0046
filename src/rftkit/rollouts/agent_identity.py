"""Tells whether an agent is the one that made a stored rollout, without running it.

The identity covers the agent's settings, its files, and the variables that those name. Its files
are the ones that the config names, and those beside them that any of them mentions, in turn.
"""

import hashlib
import importlib.util
import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rftkit.config.schema import Config
from rftkit.tasks.splits import digest_of

_CODE = (".py", ".js", ".mjs", ".cjs", ".ts", ".tsx", ".sh", ".rb", ".go")
# Logs, databases and tables are left out, since running the agent may change them.
_PROMPTS = (".txt", ".md", ".json", ".yaml", ".yml", ".toml", ".jinja", ".j2", ".prompt", ".sql")
_NOT_ITS_OWN = ("runs", "node_modules", "site-packages", "__pycache__", "venv", "captured")
# A run, a virtual environment and an exported model.
_IN_OUTPUT_FOLDERS = ("store.db", "pyvenv.cfg", "tokenizer_config.json")
_MOST_FILES = 2000
_LARGEST_FILE = 1 << 20
_WORD = re.compile(r"[\w-]+")
_IMPORT = re.compile(r"^\s*(?:import|from)\s+(.*)", re.MULTILINE)
_IN_A_PATH = re.compile(r"""(?<=["'`/])[\w-]+(?=["'`/])""")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD")
# These say how many rollouts run and how they are scored, and not what happens in one.
_NOT_BEHAVIOUR = {
    *("timeout", "retries", "first_call_timeout", "concurrency", "start_timeout"),
    *("on_error", "error_reward", "processes", "rollouts_per_process", "restart_after"),
    "sessions_per_second",
}


def is_remote(config: Config) -> bool:
    """Whether the agent may have been deployed again with nothing here to show it."""
    return any(map(config.agent.kind.selected_by_target, config.agent.targets))


def agent_identity(config: Config, agent: Callable[..., Any] | None = None) -> str:
    """A digest that changes when the agent does. `agent` stands in for `agent.target`."""
    texts = _texts_from(list(_entry_files(config, agent)))
    words = {word for text in texts for word in _WORD.findall(text)}
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in words and name != "_" and not _SECRET.search(name)
    }
    return digest_of(
        [
            config.agent.model_dump(exclude=_NOT_BEHAVIOUR),
            config.tasks.model_dump(include={"mcp", "mcp_tools"}),
            getattr(agent, "__qualname__", None),
            sorted(hashlib.sha256(text.encode()).hexdigest() for text in texts),
            ascii(sorted(variables.items())),
        ]
    )


def _entry_files(config: Config, agent: Callable[..., Any] | None) -> Iterator[Path]:
    if agent:
        with suppress(TypeError):  # It is no plain function.
            yield Path(inspect.getfile(inspect.unwrap(agent)))
    for word in (*(config.agent.command or ()), *config.tasks.mcp_command):
        yield config.root / word
    targets = [] if is_remote(config) else config.agent.targets
    for target in filter(None, (*targets, config.agent.grader)):
        source = target.rpartition(":")[0]
        if source.endswith(".py"):
            yield config.root / Path(source).expanduser()
        else:
            yield from _module_files(source.partition(".")[0], config.root)


def _module_files(name: str, root: Path) -> Iterator[Path]:
    """A top-level module's file, or all of a package's."""
    if (root / f"{name}.py").is_file():
        yield root / f"{name}.py"
    elif (root / name).is_dir():
        yield from _files_under(root / name)
    elif name != "rftkit" and (spec := importlib.util.find_spec(name)):
        yield Path(spec.origin or "")
        for folder in spec.submodule_search_locations or ():
            yield from _files_under(Path(folder))


def _texts_from(pending: list[Path]) -> list[str]:
    """The texts of these files, and of all that they lead to."""
    texts: dict[Path, str] = {}
    while pending and len(texts) < _MOST_FILES:
        path = pending.pop()
        if path in texts:
            continue
        with suppress(OSError, ValueError):  # A command's word need not be a file.
            with path.open("rb") as file:
                texts[path] = file.read(_LARGEST_FILE).decode(errors="replace")
            if path.suffix in _CODE:
                pending += _mentioned(texts[path], path.parent)
    return list(texts.values())


def _mentioned(code: str, folder: Path) -> Iterator[Path]:
    imported = {word for line in _IMPORT.findall(code) for word in _WORD.findall(line)}
    names = imported | set(_IN_A_PATH.findall(code))
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            if path.name in names:
                yield from _files_under(path)
        elif _is_named(path, code, names):
            yield path


def _is_named(file: Path, code: str, names: set[str]) -> bool:
    if file.suffix in _CODE:
        return file.stem in names or file.name in code
    if file.name == ".env":
        return "dotenv" in code
    return file.suffix in _PROMPTS and file.name in code


def _files_under(folder: Path) -> Iterator[Path]:
    is_output = any((folder / name).exists() for name in _IN_OUTPUT_FOLDERS)
    if is_output or folder.name in _NOT_ITS_OWN or folder.name.startswith("."):
        return
    for path in sorted(folder.iterdir())[:_MOST_FILES]:
        if path.is_dir() and not path.is_symlink():
            yield from _files_under(path)
        elif path.suffix in (*_CODE, *_PROMPTS):
            yield path
