"""Drives any `art.Backend`. The private names of ART's protocol are called here."""

import asyncio
import inspect
import sys
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NoReturn

import art

from rftkit.backends.art_contracts import (
    ImitatesMessages,
    ImitatesTokens,
    LeasesAdapters,
    MayOverlap,
    UnloadsAdapters,
)
from rftkit.backends.art_supervised import MessageImitation, TokenImitation
from rftkit.backends.protocol import Capabilities, Serving, Update, sampled_tokens
from rftkit.backends.serving.chat_model import ChatModel, load_end_tokens, load_template
from rftkit.backends.serving.connection import Connection
from rftkit.backends.serving.loopback import ChatRoute
from rftkit.backends.serving.relay import ChatRelay
from rftkit.backends.serving.server import ChatServer
from rftkit.backends.settings import LOSS_KEYWORDS, LearnerSettings
from rftkit.backends.trajectories import to_art
from rftkit.chat.formats import AUTO, LEFT_TO_THE_SERVER
from rftkit.errors import UsageError
from rftkit.files import make_private
from rftkit.records import Comparison, Policy, SupervisedBatch, SupervisedTurn

# ART's names for what the alarms and the dashboard read.
_METRICS = {
    "loss/train": "loss",
    "loss/entropy": "entropy",
    "loss/importance_ratio_mean": "importance_ratio",
    "loss/kl_policy_ref": "kl",
    "loss/grad_norm": "gradient_norm",
    "data/step_trainable_assistant_tokens": "trained_tokens",
    "data/step_num_gradient_steps": "optimizer_steps",
}


class ArtDriver:
    """Adapts an `art.Backend` to our `Backend` protocol.

    `model_options` are further arguments of `art.TrainableModel`, or replace ours.
    """

    def __init__(
        self,
        backend: art.Backend,
        model: str,
        learner: LearnerSettings,
        run_dir: Path,
        capabilities: Capabilities | None = None,
        **model_options: Any,
    ) -> None:
        self._backend, self._keywords = backend, learner.loss_keywords()
        self.always_kept: set[int] = set()
        """Steps that are never pruned, such as step 0 where that is the KL reference."""
        self._art_folder = run_dir / "art"
        options: dict[str, Any] = {
            "name": "policy",
            "run_name": run_dir.resolve().name,
            "project": "rftkit",
            "base_model": model,
            "base_path": str(self._art_folder),
            "lora_config": {"rank": learner.lora_rank, "alpha": learner.lora_alpha},
            "report_metrics": [],
        }
        self._model: art.TrainableModel[Any, Any] = art.TrainableModel(**options | model_options)
        # Asked even if `capabilities` are given, since Megatron checks its topology to answer.
        overlaps = isinstance(backend, MayOverlap) and (
            backend._supports_concurrent_training_and_inference(self._model)
        )
        self.capabilities = capabilities or Capabilities(
            serves_while_training=overlaps, trains_supervised=isinstance(backend, ImitatesMessages)
        )
        self._opened = AsyncExitStack()

    async def start(self, chat_format: str = AUTO) -> Serving:
        self._chat = await asyncio.to_thread(self._load_chat, chat_format)
        serving = await self._register()
        if chat_format in LEFT_TO_THE_SERVER:
            return serving
        connection = Connection(serving.base_url, serving.api_key)
        self._opened.push_async_callback(connection.close)
        route = await self._chat_route(connection, serving.policy)
        self._opened.push_async_callback(route.close)
        url, is_ours = await route.start(), isinstance(route, ChatServer)
        return Serving(url, route.api_key, serving.policy, is_ours, self._chat.template.format)

    def _load_chat(self, chat_format: str, own_template: str | None = None) -> ChatModel:
        name, window = self._model.base_model, sys.maxsize
        template = load_template(name, chat_format, own_template)
        if isinstance(self._backend, ImitatesTokens):
            window = self._backend._model_max_sequence_length(self._model)
        return ChatModel(template, load_end_tokens(name, template.tokenizer), window)

    async def _register(self) -> Serving:
        """The backend's own server."""
        self._refuse_unknown_keywords()
        model = self._model
        await model.register(self._backend)
        make_private(self._art_folder)  # where ART's backends log what they train on
        url = (model.inference_base_url or "").rstrip("/")
        return Serving(url, model.inference_api_key or "", self._policy_at(await model.get_step()))

    async def _chat_route(self, connection: Connection, policy: Policy) -> ChatRoute:
        """What the runtime calls in place of that server. ART promises only a chat route."""
        relay = ChatRelay(self._chat, connection)
        await relay.require_our_prompts(policy.model)
        return relay

    async def policy(self, step: int) -> Policy:
        # After a restart ART's servers hold only the newest adapter, until a lease loads another.
        if isinstance(self._backend, LeasesAdapters):
            async with self._backend.exact_adapter_lease(self._model, step):
                pass
        return self._policy_at(step)

    async def train(self, groups: Sequence[Comparison], learning_rate: float) -> Update:
        converted = list(map(to_art, groups))
        result = await self._backend.train(
            self._model, converted, learning_rate=learning_rate, **self._keywords
        )
        metrics = {_METRICS.get(name, name): value for name, value in result.metrics.items()}
        return self._update(result.step, {"trained_tokens": sampled_tokens(groups), **metrics})

    async def turn_problems(self, turns: Sequence[SupervisedTurn]) -> list[str | None]:
        return await self._imitation().turn_problems(turns)

    async def train_supervised(self, batches: Sequence[SupervisedBatch]) -> Update:
        metrics = await self._imitation().train(batches)
        return self._update(await self._model.get_step(), metrics)

    async def set_reference(self, step: int) -> None:
        if "kl_penalty_coef" in self._keywords:
            self._keywords.pop("kl_ref_adapter_path", None)
            self._keywords["kl_penalty_reference_step"] = step

    async def prune(self, keep: Collection[int]) -> None:
        kept = {*keep, *self.always_kept}
        if isinstance(self._backend, UnloadsAdapters):
            await self._backend.prune_model_adapters(self._model, retain_steps=kept)
        await self._backend._delete_checkpoint_files(self._model, sorted(kept))

    async def watch(self) -> NoReturn:
        """A backend in this process can fail only in one of its calls."""
        while True:
            await asyncio.Event().wait()

    async def close(self) -> None:
        await self._opened.aclose()
        await self._backend.close()

    def _imitation(self) -> TokenImitation | MessageImitation:
        if isinstance(self._backend, ImitatesTokens):
            return TokenImitation(self._backend, self._model, self._chat)
        return MessageImitation(self._backend, self._model, self._chat)

    def _update(self, step: int, metrics: dict[str, float]) -> Update:
        trained = int(metrics.pop("trained_tokens", 0))
        return Update(self._policy_at(step), trained, metrics)

    def _policy_at(self, step: int) -> Policy:
        return Policy(self._model.get_inference_name(step=step), step)

    def _refuse_unknown_keywords(self) -> None:
        taken = inspect.signature(self._backend.train).parameters
        if any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            return
        for setting, keyword in LOSS_KEYWORDS.items():
            if keyword in self._keywords and keyword not in taken:
                raise UsageError(
                    f"train.{setting} is set, but {type(self._backend).__name__}.train takes no "
                    f"`{keyword}`. Remove the setting, or use a backend that honours it."
                )
