"""The registry of dispatchers: every place where an agent can run, and what selects it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from rftkit.sdk.endpoints import is_web_address


@dataclass(frozen=True)
class DispatcherKind:
    """One dispatcher's entry. Its module is imported only if a config selects it."""

    where: str  # completes the sentence "the agent runs ..."
    dispatcher: str  # "module:Class" in this package
    keys: tuple[str, ...]  # the `[agent]` keys that it honours, of those that not every kind does
    selected_by_keys: tuple[str, ...] = ()
    selected_by_target: Callable[[str], object] = lambda target: False
    extra: str = "worker"  # installs what its module imports


def _is_arn(service: str, resource: str) -> Callable[[str], object]:
    return re.compile(rf"arn:aws[a-z-]*:{service}:[a-z0-9-]+:\d{{12}}:{resource}").fullmatch


_POOL_KEYS = ("processes", "rollouts_per_process", "restart_after", "start_timeout")

# The first is the default. If a config selects several, the last of them wins.
KINDS = {
    "in-process": DispatcherKind(
        "in the trainer's process", "in_process:InProcessDispatcher", keys=("start_timeout",)
    ),
    "processes": DispatcherKind(
        "in local processes",
        "local:LocalDispatcher",
        keys=("python", *_POOL_KEYS),
        selected_by_keys=("python", "processes"),
    ),
    "ray": DispatcherKind(
        "on Ray",
        "ray_cluster:RayDispatcher",
        keys=("ray_address", "ray_runtime_env", *_POOL_KEYS),
        selected_by_keys=("ray_address",),
        extra="ray",
    ),
    "http": DispatcherKind(
        "behind a URL", "http:HttpDispatcher", keys=("contract",), selected_by_target=is_web_address
    ),
    "agentcore": DispatcherKind(
        "on AgentCore",
        "agentcore:AgentCoreDispatcher",
        keys=("contract", "qualifier", "sessions_per_second"),
        selected_by_target=_is_arn("bedrock-agentcore", r"runtime/[\w-]+"),
        extra="aws",
    ),
    "lambda": DispatcherKind(
        "on Lambda",
        "aws_lambda:LambdaDispatcher",
        keys=("qualifier",),
        selected_by_target=_is_arn("lambda", r"function:[\w.-]+(:[\w$.-]+)?"),
        extra="aws",
    ),
    "command": DispatcherKind(
        "as a command",
        "command:CommandDispatcher",
        keys=("env", "columns"),
        selected_by_keys=("command",),
    ),
}
