"""Builds the dispatcher that the config selects."""

from pathlib import Path
from pkgutil import resolve_name

from rftkit.dispatch.base import Dispatcher
from rftkit.dispatch.host.loading import Handler
from rftkit.dispatch.in_process import InProcessDispatcher
from rftkit.dispatch.kinds import KINDS
from rftkit.dispatch.settings import AgentSettings
from rftkit.errors import UsageError


def create_dispatcher(
    settings: AgentSettings, *, root: Path, agent: Handler | None = None
) -> Dispatcher:
    """The dispatcher for `agent` if given, else for `settings.target`, relative to `root`."""
    kind = settings.kind
    if agent is not None:
        if kind is not KINDS["in-process"]:
            raise UsageError(
                "A function passed as `agent` runs in the trainer's process, but the config's "
                f"[agent] table says that it runs {kind.where}. Remove one or the other."
            )
        return InProcessDispatcher(settings, root, agent)
    if not (settings.targets or settings.command):
        raise UsageError(
            'Name the agent: set agent.target, for example to "agent.py:handler", or agent.command.'
        )
    try:
        dispatcher: type[Dispatcher] = resolve_name(f"{__package__}.{kind.dispatcher}")
    except ModuleNotFoundError as error:
        raise UsageError(
            f"An agent that runs {kind.where} needs {error.name}. "
            f"Run: pip install 'rftkit[{kind.extra}]'"
        ) from None
    return dispatcher(settings, root)
