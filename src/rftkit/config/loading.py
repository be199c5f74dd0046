"""Reads a config, and turns each mistake in it into a sentence."""

import copy
import difflib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import tomllib
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from rftkit.config.schema import Config
from rftkit.errors import UsageError
from rftkit.llm import LlmSettings
from rftkit.records import Json
from rftkit.sources import decode_text
from rftkit.store.database import FILE_NAME
from rftkit.tasks import BUILT_IN_AGENT

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

_MAX_BYTES = 1 << 20
# Setting one of these on the command line takes the place of the other in the file.
_REPLACES = {
    "train.steps": "epochs",
    "train.epochs": "steps",
    "tasks.validation": "validation_fraction",
}


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Read an `rft.toml`, its folder or a mapping, and apply the `key=value` overrides."""
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        data, root, name = copy.deepcopy(dict(source)), Path.cwd(), "The config"
    else:
        path = Path(source) / "rft.toml" if Path(source).is_dir() else Path(source)
        data, root, name = _read(path), path.absolute().parent, str(path)
    for override in overrides:
        _apply_override(data, override)
    _fill_in_for_description(data)
    _fill_in_for_replay(data)
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        problems = dict.fromkeys(map(_explain, error.errors()))
        raise UsageError("\n  ".join([f"{name} is not valid:", *problems])) from None
    config._root = root
    return config


def _read(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UsageError(f"{path} is larger than 1 MiB, so it cannot be a config.")
        return tomllib.loads(decode_text(content, str(path)))
    except OSError as error:
        is_run = isinstance(error, FileNotFoundError) and (path.parent / FILE_NAME).exists()
        raise UsageError(
            f"Cannot read the config {path}: {error.strerror}. "
            "Name an rft.toml, or a folder that holds one."
            + (" A run's folder goes in --run-dir." if is_run else "")
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def _apply_override(data: Json, override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise UsageError(f"--set takes key=value, as in train.steps=5, not {override!r}.")
    *tables, last = key.split(".")
    for table in tables:
        data = data.setdefault(table, {})
        if not isinstance(data, dict):
            raise UsageError(f"--set {key}: {table} is not a table.")
    try:
        data[last] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        data[last] = text  # the shell has taken the quotes off
    if key in _REPLACES:
        data.pop(_REPLACES[key], None)


def _fill_in_for_description(data: Json) -> None:
    """A description or an MCP server alone gets the built-in agent, and one model for the rest."""
    tasks, agent = data.get("tasks"), data.setdefault("agent", {})
    if not (isinstance(tasks, dict) and isinstance(agent, dict)):
        return
    if not (tasks.get("description") or tasks.get("mcp")):
        return
    is_built_in = not agent.get("command") and (
        agent.setdefault("target", BUILT_IN_AGENT) == BUILT_IN_AGENT
    )
    # A file of tasks may have an answer for each.
    if is_built_in and not agent.get("grader") and (tasks.get("model") or not tasks.get("train")):
        data.setdefault("judge", {})
    if isinstance(judge := data.get("judge"), dict):
        if is_built_in and tasks.get("mcp"):
            judge.setdefault("weight", 0)  # It scores only the tasks that have no answer.
        _lend_model(tasks, judge)
        _lend_model(judge, tasks)


def _fill_in_for_replay(data: Json) -> None:
    """A recorded call is matched exactly, so the judge scores only the replies that are text."""
    tasks, judge = data.get("tasks"), data.get("judge")
    if isinstance(tasks, dict) and tasks.get("transcripts") and isinstance(judge, dict):
        judge.setdefault("weight", 0)


def _lend_model(lender: Json, borrower: Json) -> None:
    """Fill in the borrower's model settings. Another model or URL must not get the API key."""
    if all(borrower.get(key, lender.get(key)) == lender.get(key) for key in ("model", "api_base")):
        lent = {key: lender[key] for key in LlmSettings.model_fields if key in lender}
        borrower.update(lent | borrower)
    elif "model" in lender:
        borrower.setdefault("model", lender["model"])


def _explain(error: ErrorDetails) -> str:
    known = list(_keys(Config))
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        last = str(error["loc"][-1])
        elsewhere = [other for other in known if other.rpartition(".")[2] == last]
        close = elsewhere or difflib.get_close_matches(key, known, n=1)
        return f"{key} is not a setting." + (
            f" Did you mean {' or '.join(close)}?" if close else ""
        )
    # Pydantic adds a name for each type of a union that it tried.
    key = key if key in known else key.rpartition(".")[0]
    if error["type"] == "missing":
        return f"{key} is required."
    if error["type"] == "value_error":
        return f"{key}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."
    if error["type"] == "model_type":
        return f"{key} must be a table, written [{key}]."
    return f"{key}: {error['msg'].removeprefix('Input ')}, but it is {error['input']!r}."


def _keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _keys(kind, f"{prefix}{name}.")


def run_folder(config: Config, given: str | os.PathLike[str] | None) -> Path:
    """The run's folder, resolved now since an agent may change the working folder."""
    return Path(given or config.root / "runs" / "default").resolve()
