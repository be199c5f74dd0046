"""What goes into the judge and what comes out. Light to import, for the config's sake."""

from dataclasses import dataclass

from pydantic import Field

from rftkit.llm import LlmSettings

Scores = list[tuple[float, str]]
"""A score from 0 to 1 and its explanation, for each trajectory of a group."""


class JudgeSettings(LlmSettings):
    """The config's `[judge]` table."""

    model: str = Field(min_length=1)
    rubric: str | None = None
    weight: float = Field(default=0.5, ge=0, le=1)
    temperature: float | None = Field(default=None, ge=0)
    max_tokens: int | None = Field(default=None, ge=1)
    concurrency: int = Field(default=8, ge=1)
    retries: int = Field(default=4, ge=0)
    backoff: float = Field(default=1, ge=0)
    timeout: float = Field(default=120, gt=0)
    max_transcript_chars: int = Field(default=40_000, ge=1000)


@dataclass(frozen=True, slots=True)
class Spend:
    """Tokens and US dollars. A model that LiteLLM has no price for costs 0."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost: float = 0.0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cost + other.cost,
        )


@dataclass(frozen=True, slots=True)
class Verdict:
    """One trajectory's score from 0 to 1, with its share of what judging its group took."""

    score: float
    explanation: str
    prompt_tokens: int
    completion_tokens: int
    cost: float
