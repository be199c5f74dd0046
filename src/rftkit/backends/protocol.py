"""What the training loop asks of a backend, in our own records, so that it needs no ART import."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol, cast

from rftkit.chat.formats import AUTO, ChatFormat
from rftkit.records import Comparison, Lesson, Policy, SupervisedBatch, SupervisedTurn


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a backend is known to do. `kinds.py` states this for each kind.

    The defaults are what is assumed of an `art.Backend` that the user passes in.
    """

    serves_while_training: bool = False
    """A model call made during an update is answered, if only once the update is over."""

    restores_optimizer: bool = False
    """It resumes from a checkpoint with the optimiser's state."""

    scores_as_sampled: bool = False
    """Its learner scores a token under the temperature and top-p that drew it."""

    keeps_adapters: bool = False
    """Its adapters are in the run folder, and it can start from one."""

    trains_supervised: bool = True
    """It can make a warm start. Of an `art.Backend`, only `turn_problems` finds that out."""

    is_steerable: bool = False
    """It is a `SteerableBackend`."""


@dataclass(frozen=True, slots=True)
class Serving:
    """A vLLM-shaped server, and the newest policy on it.

    A server that `is_ours` renders prompts and enforces schemas itself, and the runtime makes up
    for any other. There is no `chat_format` for a run that is `LEFT_TO_THE_SERVER`. The `width` of
    the model's hidden states is known only if the backend `is_steerable`.
    """

    base_url: str
    api_key: str
    policy: Policy
    is_ours: bool = False
    chat_format: ChatFormat | None = None
    width: int | None = None


@dataclass(frozen=True, slots=True)
class Update:
    """The result of training on one batch, which is already being served."""

    policy: Policy
    trained_tokens: int
    metrics: dict[str, float]


@dataclass(frozen=True, slots=True)
class UpdateSize:
    """How large an update is to be. With no `target` it is one step at the `learning_rate`.

    A `target` is a movement, in nats for each rollout. The rate is then that of the first of
    up to so many `passes`, and the later ones stay under the `highest_rate`.
    """

    learning_rate: float
    target: float | None = None
    passes: int = 1
    highest_rate: float = 1.0


def sampled_tokens(groups: Sequence[Comparison]) -> int:
    """Stands for `trained_tokens` where the backend gave no count."""
    return sum(len(turn.token_ids) for group in groups for each in group for turn in each.turns)


class Backend(Protocol):
    """Serves the policy to the runtime, and updates it."""

    capabilities: Capabilities

    async def start(self, chat_format: str = AUTO) -> Serving:
        """Load the newest checkpoint, or else the base model, and begin to serve it."""

    async def policy(self, step: int) -> Policy:
        """The policy after `step` updates, which must not have been pruned."""

    async def train(self, groups: Sequence[Comparison], learning_rate: float) -> Update: ...

    async def turn_problems(self, turns: Sequence[SupervisedTurn]) -> list[str | None]:
        """For each turn, why it cannot be trained on. Raises `UsageError` if no turn could."""

    async def train_supervised(self, batches: Sequence[SupervisedBatch]) -> Update:
        """Take an optimiser step for each batch, and serve the result as the next policy step."""

    async def set_reference(self, step: int) -> None:
        """Measure the KL penalty from this policy step, and not from where the run began."""

    async def prune(self, keep: Collection[int]) -> None:
        """Delete the checkpoints of every other policy step."""

    async def watch(self) -> NoReturn:
        """Wait for as long as the backend lives, then raise `RunError`."""

    async def close(self) -> None: ...


class SteerableBackend(Backend, Protocol):
    """One whose learner is ours, so that it can measure its weights and choose where they go."""

    async def train_steered(
        self, groups: Sequence[Comparison], lessons: Sequence[Lesson], size: UpdateSize
    ) -> Update:
        """As `train`, but it imitates the lessons in the same update, and reports its movement."""

    async def go_back(self, step: int) -> Policy:
        """Serve a copy of an earlier policy step as the next one, and train on from it."""

    async def supervised_loss(self, turns: Sequence[SupervisedTurn]) -> float:
        """The newest weights' mean cross-entropy on the replies' tokens. Nothing is trained."""


def steerable(backend: Backend) -> SteerableBackend:
    """The same backend, whose capabilities must say that it `is_steerable`."""
    assert backend.capabilities.is_steerable
    return cast(SteerableBackend, backend)
