"""What an `art.Backend` may do beyond serving and training. It declares each by having it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, Protocol, runtime_checkable

from rftkit.chat.formats import ChatFormat
from rftkit.records import SupervisedBatch


@runtime_checkable
class MayOverlap(Protocol):
    """It says whether it can sample while it trains."""

    def _supports_concurrent_training_and_inference(self, model: Any) -> bool: ...


@runtime_checkable
class LeasesAdapters(Protocol):
    """Its server loads an earlier step's adapter when that is leased."""

    def exact_adapter_lease(self, model: Any, step: int) -> AbstractAsyncContextManager[None]: ...


@runtime_checkable
class UnloadsAdapters(Protocol):
    async def prune_model_adapters(self, model: Any, *, retain_steps: set[int]) -> None: ...


@runtime_checkable
class ImitatesMessages(Protocol):
    """It makes a warm start from messages, which it tokenises as ART does."""

    def _train_sft(
        self, model: Any, trajectories: Any, config: Any, dev_config: Any
    ) -> AsyncIterator[dict[str, float]]: ...


@runtime_checkable
class ImitatesTokens(Protocol):
    """ART's `LocalBackend` and its kin, whose model service makes a warm start from token ids."""

    async def _get_service(self, model: Any) -> Any: ...

    def _model_max_sequence_length(self, model: Any) -> int: ...


@runtime_checkable
class HasOurLearner(Protocol):
    """The embedded backend, which serves our chat format itself and takes our own records."""

    def choose_chat_format(self, model: str, name: str) -> ChatFormat: ...

    async def train_supervised(self, batches: Sequence[SupervisedBatch]) -> dict[str, float]: ...

    async def watch_device(self) -> NoReturn: ...
