"""What a command is given. Its model may have a shell, and so can see all of this."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from rftkit.dispatch.assignment import Assignment, prompt_column
from rftkit.dispatch.settings import AgentSettings
from rftkit.errors import UsageError
from rftkit.records import Task
from rftkit.sdk.endpoints import MANAGED_BY

HARMLESS_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TMPDIR", "TZ"),
    *("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE"),
    *("VIRTUAL_ENV", "PYTHONPATH", "NODE_PATH", "JAVA_HOME", "LD_LIBRARY_PATH"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
)


# How a command reaches its usual model. An administrator's key is never needed for that.
_PROVIDER_VARIABLE = re.compile(
    r"(OPENAI|ANTHROPIC|AZURE_OPENAI)_(?!ADMIN).*|(?i:(https?|all)_proxy)"
)


def check_variables(settings: AgentSettings) -> None:
    missing = [name for name in settings.env if name not in os.environ]
    if missing:
        raise UsageError(
            f"agent.env names {', '.join(missing)}, which the trainer's environment lacks. Set "
            "each where you run rftkit, or take it out of agent.env."
        )


def environment(settings: AgentSettings, assignment: Assignment, folder: Path) -> dict[str, str]:
    """The few variables that a command inherits, and those of its rollout."""
    names = (*HARMLESS_VARIABLES, *settings.env)
    inherited = {name: os.environ[name] for name in names if name in os.environ}
    direct = _hosts_without_proxy(assignment)
    return {
        **inherited,
        **_model_variables(assignment),
        "no_proxy": direct,
        "NO_PROXY": direct,
        "PWD": str(folder),
        MANAGED_BY: assignment.endpoint,
    }


def payload_line(settings: AgentSettings, assignment: Assignment) -> bytes:
    """The payload for standard input, with only the columns that the command may see."""
    task = assignment.task
    if settings.columns is not None or settings.grader:
        names = (prompt_column(task.row), *(settings.columns or ()))
        row = {name: cell for name, cell in task.row.items() if name in names}
        assignment = replace(assignment, task=Task(task.id, row))
    return f"{json.dumps(assignment.payload())}\n".encode()


def _model_variables(assignment: Assignment) -> dict[str, str]:
    """Points the usual clients at the rollout, with a key that cannot report a reward.

    Where `production` answers, they keep the address and key that they always have.
    """
    if assignment.is_productions:
        return {name: v for name, v in os.environ.items() if _PROVIDER_VARIABLE.fullmatch(name)}
    key = assignment.call_key
    url = f"{assignment.endpoint}/rollout/{key}"
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",  # LangChain prefers this older name.
        "OPENAI_API_KEY": key,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": key,
    }


def _hosts_without_proxy(assignment: Assignment) -> str:
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if hosts == "*":
        return hosts
    return ",".join(filter(None, [hosts, urlsplit(assignment.endpoint).hostname]))
