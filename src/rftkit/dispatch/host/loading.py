"""Finds the function that `agent.target` or `agent.grader` names."""

import contextlib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import describe

Handler = Callable[..., Any]

_agent_folders: set[Path] = set()


class LoadError(Exception):
    """The agent cannot be used. The message names the cause and the fix."""


def load_handler(target: str, root: Path) -> Handler:
    """The agent that `target` names, which must be decorated."""
    handler = load_function(target, root, "agent")
    if "openai" in sys.modules:
        # Its client imports half a second of modules on first use. Now, the model is still loading.
        with contextlib.suppress(ImportError):
            importlib.import_module("openai.resources")
    return require_decorated(handler, target)


def load_function(target: str, root: Path, role: str) -> Any:
    """Import `file.py:function` or `module:function`, either of them relative to `root`."""
    source, _, name = target.rpartition(":")
    found = module = _import(source, root, role)
    for part in name.split("."):
        if not hasattr(found, part):
            fix = _suggest_handlers(module) if role == "agent" else f"Correct agent.{role}."
            raise LoadError(f"{source} has no function named {name!r}. {fix}")
        found = getattr(found, part)
    return found


def require_decorated(handler: Any, name: str) -> Handler:
    if not callable(handler):
        raise LoadError(f"The agent {name} is of type {type(handler).__name__}, not a function.")
    if not _is_decorated(handler):
        raise LoadError(
            f"The agent {name} lacks @rft_handler, so nothing would tie its model calls and its "
            "reward to a rollout. Add `from rftkit import rft_handler` and decorate the function."
        )
    return handler  # type: ignore[no-any-return]


def _is_decorated(handler: Any) -> bool:
    # An agent that uses our decorator has already imported it.
    sdk = sys.modules.get("rftkit.sdk.handler")
    return any(
        (sdk is not None and sdk.is_rft_handler(layer))
        or getattr(layer, "__globals__", {}).get("__name__", "").startswith("sagemaker.")
        for layer in _layers(handler)
    )


def _layers(handler: Any) -> Iterator[Any]:
    """The function and what it wraps, through decorators and `functools.partial`."""
    for _ in range(32):
        yield handler
        handler = getattr(handler, "__wrapped__", None) or getattr(handler, "func", None)
        if handler is None:
            return


def _suggest_handlers(module: ModuleType) -> str:
    names = [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value) and hasattr(value, "__wrapped__") and _is_decorated(value)
    ]
    if not names:
        return "Name a function that has @rft_handler."
    return f"Its decorated functions are: {', '.join(names)}."


def _import(source: str, root: Path, role: str) -> ModuleType:
    is_file = source.endswith(".py")
    path = (root / Path(source).expanduser()).resolve()
    if is_file and not path.is_file():
        raise LoadError(f"The {role}'s file {path} does not exist.")
    _add_to_path(path.parent if is_file else root.resolve())
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not is_file and f"{source}.".startswith(f"{error.name}."):
            raise LoadError(
                f"There is no module {source} in {root} or in the environment of {sys.executable}."
            ) from None
        other_way = ", or set agent.python to the agent's own interpreter" * (role == "agent")
        raise LoadError(
            f"The {role} {source} failed to import: {describe(error)}. Install the package for "
            f"{sys.executable}{other_way}."
        ) from None
    except (Exception, SystemExit) as error:
        raise LoadError(f"The {role} {source} failed to import: {describe(error)}") from None


def _import_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Compiled from source, because cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _add_to_path(folder: Path) -> None:
    """Make `folder`'s modules importable, ahead of an earlier agent's of the same name."""
    importlib.invalidate_caches()
    earlier = _agent_folders - {folder}
    shadowed = {
        name
        for name, module in (list(sys.modules.items()) if earlier else [])
        if "." not in name
        and name != "__main__"
        and _path_entry(module) in earlier
        and importlib.machinery.PathFinder.find_spec(name, [str(folder)])
    }
    for name in list(sys.modules):
        if name.partition(".")[0] in shadowed:
            del sys.modules[name]
    _agent_folders.add(folder)
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _path_entry(module: ModuleType) -> Path | None:
    """The entry of `sys.path` that a top-level module came from."""
    spec = getattr(module, "__spec__", None)
    if spec is None:
        return None
    location = next(iter(spec.submodule_search_locations or []), spec.origin)
    return Path(location).parent if location else None
