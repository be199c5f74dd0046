"""The config that backends read."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

LOSS_KEYWORDS = {
    "loss": "loss_fn",
    "ratio": "importance_sampling_level",
    "clip_low": "epsilon",
    "clip_high": "epsilon_high",
    "kl_penalty": "kl_penalty_coef",
}


class BackendSettings(BaseModel):
    """The `[backend]` table: where and how the model runs."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kind: Literal["embedded", "vllm", "art-local", "art-megatron", "art-serverless", "tinker"] = (
        "embedded"
    )
    device: str | None = Field(default=None, pattern=r"^(cpu|mps|cuda(:\d+)?)$")
    dtype: Literal["float32", "bfloat16"] | None = None
    threads: int | None = Field(default=None, ge=1)
    memory_gb: float | None = Field(default=None, gt=0)
    max_context: int | None = Field(default=None, ge=16)
    url: str | None = Field(default=None, pattern=r"^https?://")
    timeout: float = Field(default=1800, gt=0)
    command: list[str] | None = Field(default=None, min_length=1)
    server_run_dir: str | None = None


class LearnerSettings(BaseModel):
    """The keys of the `[train]` table that say what is being trained, and by which loss."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    seed: int = Field(default=0, ge=0, lt=2**63)
    lora_rank: int = Field(default=8, ge=1, le=512)
    lora_alpha: int = Field(default=16, ge=1)
    init_adapter: str | None = None
    loss: Literal["cispo", "ppo"] = "cispo"
    ratio: Literal["token", "sequence"] = "token"
    clip_low: float | None = Field(default=None, ge=0, le=1)
    clip_high: float | None = Field(default=None, ge=0)
    kl_penalty: float = Field(default=0, ge=0)

    def loss_keywords(self) -> dict[str, Any]:
        """The loss settings that differ from the defaults, as keywords of ART's `train`."""
        changed = self.model_dump(include=set(LOSS_KEYWORDS), exclude_defaults=True)
        return {LOSS_KEYWORDS[key]: value for key, value in changed.items()}
