"""Chooses the dispatcher."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rftkit.dispatch.host.loading import load_handler, require_decorated
from rftkit.dispatch.in_process import InProcessDispatcher
from rftkit.dispatch.local import LocalProcess, find_python
from rftkit.dispatch.pool import PoolDispatcher
from rftkit.dispatch.protocol import Dispatcher
from rftkit.dispatch.settings import AgentSettings, Kind
from rftkit.errors import UsageError

_EXTRA_OF = {Kind.RAY: "ray", Kind.AGENTCORE: "aws", Kind.LAMBDA: "aws"}


def create_dispatcher(
    settings: AgentSettings, *, root: Path, agent: Callable[..., Any] | None = None
) -> Dispatcher:
    """The dispatcher for `agent` if given, else for `settings.target`, relative to `root`."""
    if agent is not None:
        return _for_function(agent, settings)
    if not settings.targets:
        raise UsageError('Name the agent: set agent.target, for example to "agent.py:handler".')
    try:
        return _for_target(settings, root)
    except ModuleNotFoundError as error:
        extra = _EXTRA_OF.get(settings.kind, "worker")
        raise UsageError(
            f"An agent that runs {settings.kind.value} needs {error.name}. "
            f"Run: pip install 'rftkit[{extra}]'"
        ) from None


def _for_target(settings: AgentSettings, root: Path) -> Dispatcher:
    target = settings.targets[0]
    match settings.kind:
        case Kind.IN_PROCESS:
            return InProcessDispatcher(partial(load_handler, target, root), settings.start_timeout)
        case Kind.PROCESSES:
            python = find_python(settings.python, root)
            return PoolDispatcher(settings, partial(LocalProcess, python, target, root))
        case Kind.RAY:
            from rftkit.dispatch.cluster import RayDispatcher

            return RayDispatcher(settings, root)
        case Kind.HTTP:
            from rftkit.dispatch.http import HttpDispatcher

            return HttpDispatcher(settings)
        case Kind.AGENTCORE:
            from rftkit.dispatch.agentcore import AgentCoreDispatcher

            return AgentCoreDispatcher(settings)
        case Kind.LAMBDA:
            from rftkit.dispatch.aws_lambda import LambdaDispatcher

            return LambdaDispatcher(settings)


def _for_function(agent: Callable[..., Any], settings: AgentSettings) -> Dispatcher:
    if settings.kind is not Kind.IN_PROCESS:
        raise UsageError(
            "A function passed as `agent` runs in the trainer's process, but the config's [agent] "
            f"table says that it runs {settings.kind.value}. Remove one or the other."
        )
    name = getattr(agent, "__name__", type(agent).__name__)
    return InProcessDispatcher(partial(require_decorated, agent, name), settings.start_timeout)
