"""The config's `[agent]` table."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from rftkit.dispatch.kinds import KINDS, DispatcherKind
from rftkit.sdk.endpoints import is_web_address

MAX_CONCURRENCY = 10_000
MAX_PROCESSES = 1_024
MAX_REPLY_BYTES = 64 * 2**20
# Each rollout of a command is a process, and the usual default would not fit a laptop's memory.
_COMMANDS_AT_ONCE = 32


class AgentSettings(BaseModel):
    """Which agent to run, where, and with what limits. `kinds.py` has each host's keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    target: str | list[str] | None = None
    command: list[str] | None = None
    env: list[str] = []
    columns: list[str] | None = None
    grader: str | None = None
    timeout: float = Field(default=600, gt=0, le=86_400)
    retries: int = Field(default=2, ge=0, le=100)
    first_call_timeout: float = Field(default=120, gt=0, le=86_400)
    concurrency: int = Field(default=256, ge=1, le=MAX_CONCURRENCY)
    on_error: Literal["miss", "retry"] = "miss"
    error_reward: float | None = Field(default=None, ge=-1e30, le=1e30)
    start_timeout: float = Field(default=300, gt=0, le=86_400)

    python: str | None = Field(default=None, min_length=1)
    processes: int | None = Field(default=None, ge=1, le=MAX_PROCESSES)
    rollouts_per_process: int | None = Field(default=None, ge=1)
    restart_after: int | None = Field(default=None, ge=1)
    ray_address: str | None = Field(default=None, min_length=1)
    ray_runtime_env: dict[str, Any] | None = None

    contract: Literal["sagemaker", "toolkit_config", "toolkit_rollout"] = "sagemaker"
    s3_bucket: str | None = Field(default=None, pattern=r"^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$")
    qualifier: str | None = Field(default=None, pattern=r"^[\w$.-]{1,128}$")
    sessions_per_second: float = Field(default=25, gt=0)

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target or []

    @property
    def host_timeout(self) -> float:
        """How long to wait for a host. Short of both deadlines, so that the host gets the blame."""
        return min(self.timeout, self.first_call_timeout) / 2

    @property
    def kind(self) -> DispatcherKind:
        """The kind of dispatcher that these settings select."""
        for kind in reversed(KINDS.values()):
            by_key = any(getattr(self, key) for key in kind.selected_by_keys)
            if by_key or any(map(kind.selected_by_target, self.targets)):
                return kind
        return KINDS["in-process"]

    @field_validator("target")
    @classmethod
    def _check_target(cls, target: str | list[str] | None) -> str | list[str] | None:
        if isinstance(target, list):
            if not target or not all(_is_remote(url) and is_web_address(url) for url in target):
                raise ValueError("a list of targets must hold one or more http(s) URLs")
        elif target is not None and not _is_remote(target):
            check_function_target(target)
        return target

    @field_validator("command", mode="before")
    @classmethod
    def _check_command(cls, command: object) -> object:
        words = command if isinstance(command, list | tuple) else ()
        is_text = all(isinstance(word, str) and "\0" not in word for word in words)
        if command is not None and not (words and words[0] and is_text):
            raise ValueError(
                'no shell runs it, so list the program and each argument as text, as in ["node", '
                '"agent.js"]'
            )
        return command

    @field_validator("env", mode="before")
    @classmethod
    def _check_env(cls, names: object) -> object:
        # The message shows no value, which may be a secret.
        if not isinstance(names, list | tuple) or not all(map(_names_a_variable, names)):
            raise ValueError(
                'list only the names of variables, as in ["DATABASE_URL"], and set their values '
                "where you run rftkit"
            )
        return names

    @field_validator("grader")
    @classmethod
    def _check_grader(cls, grader: str | None) -> str | None:
        if grader is not None and not _names_a_function(grader):
            raise ValueError("write it as grade.py:function or package.module:function")
        return grader

    @model_validator(mode="before")
    @classmethod
    def _fewer_commands_at_once(cls, table: Any) -> Any:
        is_command = isinstance(table, dict) and table.get("command")
        return {"concurrency": _COMMANDS_AT_ONCE, **table} if is_command else table

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> "AgentSettings":
        if self.target and self.command:
            raise ValueError("`target` and `command` both name the agent: remove one")
        for name, field in AgentSettings.model_fields.items():
            kinds = [kind for kind in KINDS.values() if name in kind.keys]
            # Compared with the default, so that a saved config, which spells all out, loads again.
            if kinds and self.kind not in kinds and getattr(self, name) != field.default:
                if name == "start_timeout" and self.grader:
                    continue
                needs_processes = self.kind is KINDS["in-process"] and KINDS["processes"] in kinds
                other_way = ", or set agent.processes" if needs_processes else ""
                raise ValueError(
                    f"agent.{name} is for an agent that runs "
                    f"{' or '.join(kind.where for kind in kinds)}, but this one runs "
                    f"{self.kind.where}. Remove it{other_way}."
                )
        if (self.contract == "toolkit_rollout") != (self.s3_bucket is not None):
            raise ValueError(
                'agent.s3_bucket and agent.contract = "toolkit_rollout" go together: such an agent '
                "leaves its results in S3, and no other does. Set both or neither."
            )
        if self.qualifier and self.kind is KINDS["lambda"] and self.targets[0].count(":") > 6:
            raise ValueError("agent.target already names a version. Remove agent.qualifier.")
        return self


def _names_a_variable(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier()


def _names_a_function(target: str) -> bool:
    source, _, name = target.rpartition(":")
    is_source = source.endswith(".py") or all(part.isidentifier() for part in source.split("."))
    return is_source and all(part.isidentifier() for part in name.split("."))


def check_function_target(target: str) -> None:
    if not _names_a_function(target):
        raise ValueError(
            f"{target!r} does not name a function. Write it as agent.py:function or "
            "package.module:function (a URL starts with http:// or https://)"
        )


def _is_remote(target: str) -> bool:
    """Whether `target` names a host and not a function. A malformed URL or ARN raises."""
    if any(kind.selected_by_target(target) for kind in KINDS.values()):
        return True
    if "://" in target:
        raise ValueError("an agent's URL must look like http://host:port or https://host")
    if target.startswith("arn:"):
        raise ValueError(
            f"{target!r} is neither arn:aws:bedrock-agentcore:REGION:ACCOUNT:runtime/ID nor "
            "arn:aws:lambda:REGION:ACCOUNT:function:NAME (name an endpoint with agent.qualifier)"
        )
    return False
