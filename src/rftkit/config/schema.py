"""The tables of `rft.toml`. Those that belong to one layer are defined there."""

import re
from pathlib import Path
from typing import Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rftkit.backends import BackendSettings, LearnerSettings
from rftkit.chat import formats
from rftkit.dispatch import AgentSettings
from rftkit.llm import LlmSettings
from rftkit.records import Json, Sampling
from rftkit.rewards.judge.judge import JudgeSettings
from rftkit.rewards.rules import RewardRules
from rftkit.runtime.options import variable_name_problem
from rftkit.tasks import TaskSettings
from rftkit.tasks.settings import TranscriptSettings

DEFAULT_STEPS = 30


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=()
    )


class TrainSettings(LearnerSettings):
    steps: int | None = Field(default=None, ge=0)
    epochs: int | None = Field(default=None, ge=1)
    groups_per_step: int = Field(default=8, ge=1, le=4096)
    group_size: int = Field(default=8, ge=2, le=1024)
    learning_rate: float | None = Field(default=None, ge=0, le=1)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: int = Field(default=0, ge=0)
    max_staleness: int = Field(default=0, ge=0, le=64)
    advantage: Literal["rollout", "per_turn"] = "rollout"
    adaptive_groups: bool | None = None
    stop_at: float | None = Field(default=None, gt=0, le=1)
    patience: int = Field(default=20, ge=0)

    @property
    def has_adaptive_groups(self) -> bool:
        """A rate that is given was chosen for whole groups, and would be too high for pairs."""
        return self.learning_rate is None if self.adaptive_groups is None else self.adaptive_groups

    @model_validator(mode="after")
    def _one_length(self) -> "TrainSettings":
        if self.steps is not None and self.epochs is not None:
            raise ValueError("`steps` and `epochs` both set the run's length: remove one")
        return self


class WarmStartSettings(TranscriptSettings, LlmSettings):
    """Supervised training before GRPO, on `transcripts`, on those of a teacher `model`, or both."""

    max_tasks: int = Field(default=1000, ge=1)
    epochs: int | None = Field(default=None, ge=1, le=1000)
    batch_size: int | None = Field(default=None, ge=1, le=4096)
    learning_rate: float | None = Field(default=None, gt=0, le=1)

    @model_validator(mode="after")
    def _has_a_source(self) -> "WarmStartSettings":
        if not (self.transcripts or self.model):
            raise ValueError("it needs `transcripts`, a teacher as `model`, or both")
        if not self.transcripts and (self.group or self.reward_from):
            raise ValueError("`group` and `reward_from` choose among `transcripts`")
        if not self.model and (self.api_base or self.api_key_env):
            raise ValueError("`api_base` and `api_key_env` belong to a teacher: name it as `model`")
        return self


class EvalSettings(_Table):
    temperature: float = Field(default=0.0, ge=0, le=2)
    success_threshold: float | None = None
    every: int = Field(default=10, ge=1)
    samples: int = Field(default=1, ge=1, le=1024)
    max_tasks: int = Field(default=500, ge=1)


class SamplingSettings(_Table):
    # At zero, the rollouts of a group would all be the same.
    temperature: float = Field(default=1.0, gt=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    max_tokens: int = Field(default=512, ge=1)


class ModelOptions(_Table):
    """The model's chat format, and its template's variables for calls that do not set them."""

    chat_format: str = formats.AUTO
    chat_template_kwargs: dict[str, JsonValue] = {}

    @field_validator("chat_format")
    @classmethod
    def _check_format(cls, name: str) -> str:
        if name not in formats.NAMES:
            raise ValueError(f"it must be one of {', '.join(formats.NAMES)}")
        return name

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_variables(cls, variables: Json) -> Json:
        if problem := variable_name_problem(variables):
            raise ValueError(problem)
        return variables


class RuntimeSettings(_Table):
    host: str = "127.0.0.1"
    port: int = Field(default=0, ge=0, le=65535)
    public_url: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None


class MetricsSettings(_Table):
    """The trackers to log to. `mlflow` is an experiment, and `wandb` is `[entity/]project`."""

    tensorboard: bool = False
    mlflow: str | None = Field(default=None, min_length=1, max_length=256)
    wandb: str | None = None

    @field_validator("wandb")
    @classmethod
    def _check_project(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"([\w.-]+/)?[^/\\#?%:,]{1,128}", name):
            raise ValueError("it must be a project's name, or entity/project")
        return name


class RunSettings(_Table):
    mirror: str | None = None
    keep_every: int | None = Field(default=None, ge=1)

    @field_validator("mirror")
    @classmethod
    def _check_mirror(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"s3://[\w.-]{3,255}(/.{0,800})?", url):
            raise ValueError("it must look like s3://bucket/prefix, with a prefix for each run")
        return url


class Config(_Table):
    """A whole `rft.toml`. A new key also needs its row in docs/config.md."""

    model: str = Field(min_length=1)
    model_options: ModelOptions = ModelOptions()
    agent: AgentSettings = AgentSettings()
    tasks: TaskSettings
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    sampling: SamplingSettings = SamplingSettings()
    backend: BackendSettings = BackendSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    run: RunSettings = RunSettings()
    metrics: MetricsSettings = MetricsSettings()
    judge: JudgeSettings | None = None
    warm_start: WarmStartSettings | None = None

    _root: Path = PrivateAttr(default_factory=Path.cwd)

    @field_validator("train")
    @classmethod
    def _can_stop(cls, train: TrainSettings, info: ValidationInfo) -> TrainSettings:
        tasks = info.data.get("tasks")
        if train.stop_at and tasks and not tasks.has_validation:
            raise ValueError(
                "`stop_at` goes by validation. Set tasks.validation or tasks.validation_fraction"
            )
        return train

    @property
    def root(self) -> Path:
        """The folder that the config's paths are relative to."""
        return self._root

    def path(self, name: str | None) -> Path | None:
        return self._root / Path(name).expanduser() if name else None

    @property
    def model_source(self) -> str:
        """The model's folder if there is one, else its name on Hugging Face."""
        folder = self.path(self.model)
        return str(folder) if folder and folder.is_dir() else self.model

    @property
    def rules(self) -> RewardRules:
        weight = self.judge.weight if self.judge else None
        per_turn = self.train.advantage == "per_turn"
        return RewardRules(per_turn, self.agent.error_reward, weight, self.agent.on_error)

    def min_reward(self, table: TranscriptSettings) -> float | None:
        """The reward that a table's transcripts need, if the user has set one."""
        return self.eval.success_threshold if table.min_reward is None else table.min_reward

    @property
    def train_sampling(self) -> Sampling:
        return Sampling(**self.sampling.model_dump())

    @property
    def eval_sampling(self) -> Sampling:
        return Sampling(self.eval.temperature, self.sampling.top_p, self.sampling.max_tokens)
