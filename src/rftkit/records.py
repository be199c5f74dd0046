"""What a run is made of. The names are the same in SQL, on the command line and in the docs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]
Split = Literal["train", "validation", "test", "teacher"]

REFERENCE = "reference"
"""The column of a task that holds an answer which is known to be good."""
PAYLOAD_FIELDS = "payload_fields"
"""The column of a task that lists those of its others which are fields of the payload too."""


class Status(str, Enum):
    """Where a rollout is in its life, spelled as on SageMaker's wire."""

    PENDING = "pending"
    READY = "ready"
    REWARD_RECEIVED = "reward_received"
    FAILED = "failed"


class Cause(str, Enum):
    """Why a rollout has no reward."""

    AGENT_ERROR = "agent_error"
    ENVIRONMENT_ERROR = "environment_error"
    SKIPPED = "skipped"
    BAD_REQUEST = "bad_request"
    INVALID_REWARD = "invalid_reward"
    NO_REWARD = "no_reward"
    NO_MODEL_CALL = "no_model_call"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    DISPATCH_ERROR = "dispatch_error"
    WORKER_DIED = "worker_died"
    UPSTREAM_ERROR = "upstream_error"
    INTERRUPTED = "interrupted"
    PROMPT_TOO_LONG = "prompt_too_long"
    OUT_OF_TOKENS = "out_of_tokens"
    CONTEXT_OVERFLOW = "context_overflow"


class Blame(str, Enum):
    """Whose fault a failure is. Only a miss is scored."""

    MISS = "miss"
    ENVIRONMENT = "environment"
    OTHER = "other"
    """A mistake in the agent, its reward or its task."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Why one rollout has no reward, as a code and in words."""

    cause: Cause
    error: str


@dataclass(frozen=True, slots=True)
class Task:
    """One row of the user's data. The id is the same whenever the same file is read.

    `source` and `place` say where it was read, as in "tasks.csv, line" and 37. They are not stored.
    """

    id: str
    row: Json
    source: str = field(default="", compare=False)
    place: int = field(default=0, compare=False)


@dataclass(frozen=True, slots=True)
class Sampling:
    """The sampling settings that a run imposes on its agent's model calls."""

    temperature: float = 1.0
    top_p: float = 1.0
    max_tokens: int = 512


@dataclass(frozen=True, slots=True)
class Policy:
    """The weights after `step` updates, which the model server knows as `model`."""

    model: str
    step: int


@dataclass(frozen=True, slots=True)
class Slot:
    """The place in a group that a rollout is an attempt to fill.

    In training, `group` counts the tasks drawn since the run began. In the other splits it is
    the task's position. `step` is the step that the rollout was collected for.
    """

    task_id: str
    split: Split
    step: int
    group: int
    index: int


@dataclass(frozen=True, slots=True)
class Turn:
    """One model call. `request` and `response` are OpenAI chat bodies without token data.

    A rollout's turns share what their requests and prompts have in common, so change neither.
    """

    request: Json
    response: Json
    prompt_token_ids: Sequence[int]
    token_ids: list[int]
    logprobs: list[float]
    policy_step: int
    started_at: float
    ended_at: float

    @property
    def reply(self) -> Json:
        message: Json = self.response["choices"][0]["message"]
        return message

    @property
    def finish_reason(self) -> str:
        return str(self.response["choices"][0]["finish_reason"])


class Credit(NamedTuple):
    """The reward that a step gave a rollout in the end, and its advantage or one for each turn."""

    reward: float
    advantage: float | list[float]


@dataclass(frozen=True, slots=True)
class RolloutRecord:
    """One attempt at a task. `slot` is None when no trainer dispatched it.

    `rewards` and `metrics` are the agent's own and `score` is a judge's. Only `status` says whether
    the rewards count: a failed rollout keeps the ones that its agent reported. `answered_by` names
    the model that stood in for the policy, if one did, and `waited` is the seconds that its rate
    limit took. A step has `consumed` every rollout that it gave a `credit`, even in a flat group.
    """

    id: str
    slot: Slot | None
    policy_step: int
    status: Status
    rewards: list[float] | None
    failure: Failure | None
    consumed: bool
    started_at: float
    ended_at: float | None
    score: float | None = None
    score_details: Json | None = None
    metrics: dict[str, float] | None = None
    answered_by: str | None = None
    waited: float = 0.0
    credit: Credit | None = None


@dataclass(frozen=True, slots=True)
class Trajectory:
    """A finished rollout with the turns that its agent received."""

    rollout: RolloutRecord
    turns: list[Turn]

    @property
    def answered_by(self) -> str:
        """The outside model's name, or "policy"."""
        slot = self.rollout.slot
        if self.rollout.answered_by is None and slot and slot.split == "teacher" and self.turns:
            return str(self.turns[0].request["model"])  # Store format 2 had it nowhere else.
        return self.rollout.answered_by or "policy"


@dataclass(frozen=True, slots=True)
class Transcript:
    """A conversation as text, from any model, in OpenAI's form. It has no token ids.

    An assistant message with `"weight": 0` is history, and is not learned from. `source` says
    where the transcript was read, as in "good.jsonl, line 37". `options` are the other fields of
    its calls that shape a prompt, such as `chat_template_kwargs`. `model` wrote it, if known,
    where the agent had asked for `asked_model`. `usage` sums the tokens of its calls, if known.
    One that was captured has its handler's `payload`, and `ends_its_call` if it has the last reply.
    """

    id: str
    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    reward: float | None = None
    options: Json = field(default_factory=dict)
    model: str = ""
    source: str = field(default="", compare=False)
    asked_model: str = field(default="", compare=False)
    captured_at: float | None = field(default=None, compare=False)
    usage: dict[str, int] = field(default_factory=dict, compare=False)
    payload: Json = field(default_factory=dict, compare=False)
    ends_its_call: bool = field(default=True, compare=False)

    @property
    def replies(self) -> list[int]:
        """The positions of the assistant messages that are learned from."""
        return [
            position
            for position, message in enumerate(self.messages)
            if position and message["role"] == "assistant" and message.get("weight", 1)
        ]


@dataclass(frozen=True, slots=True)
class SupervisedTurn:
    """A reply to learn, after the request that a model server would have got for it.

    `variables` are the chat template's.
    """

    messages: list[Json]
    tools: list[Json] | None
    variables: Json
    reply: Json


Lesson = list[SupervisedTurn]
"""A good conversation on a task that the model has just failed, to be imitated beside GRPO."""


class SupervisedBatch(NamedTuple):
    """What one optimiser step of a warm start trains on."""

    turns: list[SupervisedTurn]
    learning_rate: float


@dataclass(frozen=True, slots=True)
class FailedRollout:
    """An attempt that earned no reward, with its task and whose fault that was."""

    id: str
    task: Task
    cause: Cause
    error: str
    blame: Blame


class Member(NamedTuple):
    """Turns that earned one reward together."""

    turns: list[Turn]
    reward: float


Comparison = list[Member]
"""Members that GRPO compares with one another: a group's rollouts, or their nth turns."""

GroupOutcome = Literal["trained", "flat", "failed"]


@dataclass(frozen=True, slots=True)
class Group:
    """The rollouts of one task, scored.

    `credits` has the credit of each rollout that counts, by id, and `misses` are the ids that were
    given theirs for failing. `comparisons` is what a backend trains on, and is empty if the rewards
    are all equal. `failures` includes retried attempts. `unscored` means that the judge failed.
    """

    number: int
    trajectories: list[Trajectory]
    credits: dict[str, Credit] = field(default_factory=dict)
    misses: frozenset[str] = frozenset()
    comparisons: list[Comparison] = field(default_factory=list)
    failures: list[FailedRollout] = field(default_factory=list)
    unscored: bool = False

    @property
    def rewards(self) -> dict[str, float]:
        return {id_: credit.reward for id_, credit in self.credits.items()}

    @property
    def scored(self) -> list[Trajectory]:
        return [each for each in self.trajectories if each.rollout.id in self.credits]

    @property
    def outcome(self) -> GroupOutcome:
        if self.comparisons:
            return "trained"
        return "flat" if len(self.credits) > 1 else "failed"


@dataclass(frozen=True, slots=True)
class Alarm:
    """Something that went wrong in a step, with what to do about it.

    Programs go by `code`, which for failed rollouts is their `Cause`. `count` is the number of
    rollouts, groups or replies concerned, or 1. A `blocking` fault stops learning; others slow it.
    """

    code: str
    count: int
    text: str
    headline: str = ""
    blocking: bool = False

    def __str__(self) -> str:
        return f"{self.headline}: {self.text}" if self.headline else self.text


@dataclass(frozen=True, slots=True)
class Step:
    """One pass of the loop. `policy_step` counts updates, so it stands still on a flat batch.

    `rules` are those that turned rewards into groups, which may change when a run is resumed.
    `failures` counts every failed attempt by cause, and `misses` and `environment_failures` are
    two parts of it. A `supervised` step is part of the warm start, which comes before all others,
    and has no groups. `metric_rollouts` says how many rollouts the mean of each of the agent's
    metrics covers. A step that `went_back_to` an earlier one trains nothing, and only takes up that
    step's weights again.
    """

    step: int
    policy_step: int
    reward_mean: float | None
    seconds: float
    trained_tokens: int
    groups: dict[int, GroupOutcome]
    failures: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    alarms: list[Alarm] = field(default_factory=list)
    rules: Json = field(default_factory=dict)
    misses: dict[str, int] = field(default_factory=dict)
    environment_failures: dict[str, int] = field(default_factory=dict)
    supervised: bool = False
    metric_rollouts: dict[str, int] = field(default_factory=dict)
    went_back_to: int | None = None

    @property
    def is_grpo(self) -> bool:
        """Whether it is one of those that `train.steps`, `eval.every` and the alarms count."""
        return not self.supervised and self.went_back_to is None


@dataclass(frozen=True, slots=True)
class Eval:
    """Validation of the weights that stood after `step`. It counts failures as a `Step` does.

    `ranking` sets it beside the run's others, under the run's latest rules: how many rollouts
    `finished`, the sum that they `earned`, how many `missed`, and the `floor` that a miss gets.
    `warm_started` marks the weights that the warm start ended with. `lost` counts the tasks that
    have no score. `conditions` is a digest of the agent and the settings that it ran with.
    """

    step: int
    policy_step: int
    reward_mean: float | None
    pass_at_1: float | None
    tasks: int
    failures: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    rules: Json = field(default_factory=dict)
    misses: dict[str, int] = field(default_factory=dict)
    environment_failures: dict[str, int] = field(default_factory=dict)
    ranking: dict[str, float] = field(default_factory=dict)
    warm_started: bool = False
    metric_rollouts: dict[str, int] = field(default_factory=dict)
    lost: int = 0
    conditions: str = ""
