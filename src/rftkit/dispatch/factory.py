"""Chooses the dispatcher."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rftkit.dispatch.host.loading import load_handler, require_decorated
from rftkit.dispatch.in_process import InProcessDispatcher
from rftkit.dispatch.protocol import Dispatcher
from rftkit.dispatch.settings import AgentSettings, Kind
from rftkit.errors import UsageError


def create_dispatcher(
    settings: AgentSettings, *, root: Path, agent: Callable[..., Any] | None = None
) -> Dispatcher:
    """The dispatcher for `agent` if given, else for `settings.target`, relative to `root`."""
    if agent is not None:
        return _for_function(agent, settings)
    if not settings.targets:
        raise UsageError('Name the agent: set agent.target, for example to "agent.py:handler".')
    load = partial(load_handler, settings.targets[0], root)
    return InProcessDispatcher(load, settings.start_timeout)


def _for_function(agent: Callable[..., Any], settings: AgentSettings) -> Dispatcher:
    if settings.kind is not Kind.IN_PROCESS:
        raise UsageError(
            "A function passed as `agent` runs in the trainer's process, but the config's [agent] "
            f"table says that it runs {settings.kind.value}. Remove one or the other."
        )
    name = getattr(agent, "__name__", type(agent).__name__)
    return InProcessDispatcher(partial(require_decorated, agent, name), settings.start_timeout)
