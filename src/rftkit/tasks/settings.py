"""The config's `[tasks]` table."""

import shlex
from typing import Annotated, Any

import pydantic
from pydantic import BaseModel, Field, StringConstraints, field_validator, model_validator

from rftkit.llm import LlmSettings

_Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_OneOrMore = _Text | Annotated[list[_Text], Field(min_length=1)]
MAX_TRANSCRIPTS = 5000
_JOB_WITH_TOOLS = "Answer users' requests with the help of tools."


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding, such as utf-8 or cp1252") from None
    return name


def _is_url(server: str) -> bool:
    return server.startswith(("http://", "https://"))


def _words(command: str | list[str]) -> list[str]:
    """A command's words. Text is split at spaces outside quotes, and nothing is expanded."""
    return shlex.split(command) if isinstance(command, str) else command


class TranscriptSettings(BaseModel):
    """The keys that name some transcripts and choose among them, for a replay or a warm start."""

    transcripts: _Text | None = None
    min_reward: float | None = None
    require_reward: bool = False
    unrated_from: _OneOrMore | None = None
    group: _OneOrMore | None = None
    reward_from: _Text | None = None
    max_transcripts: int = Field(default=MAX_TRANSCRIPTS, ge=1)


class TaskSettings(TranscriptSettings, LlmSettings):
    """Where tasks come from: `train` names a file, or `model` generates them from `description`.

    `mcp` is a server whose tools the writer tries, and which the built-in agent calls. With
    `transcripts`, their replies are replayed.
    """

    train: _Text | None = None
    validation: _Text | None = None
    test: _Text | None = None
    validation_fraction: float | None = Field(default=None, ge=0, lt=1)
    test_fraction: float | None = Field(default=None, ge=0, lt=1)
    prompt_column: _Text | None = None
    encoding: Annotated[_Text, pydantic.AfterValidator(_known_encoding)] | None = None

    description: _Text | None = None
    mcp: str | list[str] | None = None
    mcp_tools: list[str] | None = Field(default=None, min_length=1)
    mcp_key_env: _Text | None = None
    count: int = Field(default=100, ge=2, le=100_000)
    batch_size: int = Field(default=20, ge=1, le=100)
    concurrency: int = Field(default=4, ge=1)
    retries: int = Field(default=4, ge=0)
    timeout: float = Field(default=120, gt=0)

    @property
    def has_validation(self) -> bool:
        by_default = self.validation_fraction is None and not self.train
        return bool(self.validation or self.validation_fraction or by_default)

    @property
    def mcp_url(self) -> str | None:
        return self.mcp if isinstance(self.mcp, str) and _is_url(self.mcp) else None

    @property
    def mcp_command(self) -> list[str]:
        return [] if self.mcp is None or self.mcp_url else _words(self.mcp)

    @field_validator("mcp")
    @classmethod
    def _check_server(cls, server: str | list[str] | None) -> str | list[str] | None:
        if server is None or (isinstance(server, str) and _is_url(server)):
            return server
        program = next(iter(_words(server)), "")
        if not program or "://" in program:
            raise ValueError("give an http(s) URL, or the command that starts the server")
        return server

    @model_validator(mode="before")
    @classmethod
    def _describe_a_job_with_tools(cls, table: Any) -> Any:
        if isinstance(table, dict) and table.get("mcp") and not table.get("train"):
            return {**table, "description": table.get("description") or _JOB_WITH_TOOLS}
        return table

    @model_validator(mode="after")
    def _one_source_each(self) -> "TaskSettings":
        if not (self.train or self.description or self.transcripts):
            raise ValueError(
                "set `train` to a task file, or `description` or `mcp` to have tasks written, or "
                "`transcripts` to replay them"
            )
        if self.transcripts and (other := self.train or self.description):
            name = "train" if other is self.train else "mcp" if self.mcp else "description"
            raise ValueError(f"`transcripts` and `{name}` both give the tasks: remove one")
        is_choosing = self.min_reward is not None or self.require_reward or self.unrated_from
        if (is_choosing or self.group or self.reward_from) and not self.transcripts:
            raise ValueError(
                "`min_reward`, `require_reward`, `unrated_from`, `group` and `reward_from` choose "
                "among `transcripts`"
            )
        if self.mcp_tools and not self.mcp:
            raise ValueError("`mcp_tools` needs `mcp`, the server that has them")
        if self.mcp_key_env and not self.mcp_url:
            raise ValueError("`mcp_key_env` is only for an `mcp` that is a URL")
        if self.train and self.description:
            raise ValueError("`train` and `description` both give the tasks: remove one")
        if self.validation and self.validation_fraction:
            raise ValueError(
                "`validation` and `validation_fraction` both give the validation tasks: remove one"
            )
        return self

    @model_validator(mode="after")
    def _one_source_of_test_tasks(self) -> "TaskSettings":
        if self.test_fraction and self.test:
            raise ValueError("`test` and `test_fraction` both give the test tasks: remove one")
        if self.test_fraction and self.transcripts:
            raise ValueError(
                "the gate runs the real agent, so its tasks cannot come from `transcripts`: set "
                "`test` to a file in place of `test_fraction`"
            )
        return self
