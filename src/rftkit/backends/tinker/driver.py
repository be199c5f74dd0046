"""Puts the run's settings into Tinker's terms, and a deadline on every call."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, redirect_stdout
from pathlib import Path

import tinker
from art.tinker.renderers import get_renderer_name
from tinker_cookbook.tokenizer_utils import get_tokenizer

from rftkit.backends.art_driver import ArtDriver
from rftkit.backends.protocol import Backend, Serving, Update
from rftkit.backends.serving.chat_model import ChatModel, template_of
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.backends.tinker.backend import NativeBackend, end_session, without_key
from rftkit.backends.tinker.cookbook import CookbookModel
from rftkit.backends.tinker.sampling import TinkerServer
from rftkit.chat.formats import AUTO, FALLBACK, LEFT_TO_THE_SERVER
from rftkit.chat.templates import ChatTemplate
from rftkit.errors import RftError, RunError, UsageError
from rftkit.records import Comparison, Policy

# Why each of these keys of [train] must keep its default.
_REFUSED = {
    "ratio": "its losses take a ratio for each token",
    "lora_alpha": "it chooses the adapter's scale itself",
    "init_adapter": "it takes no adapter from outside",
}


def create(
    model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
) -> Backend:
    for key in learner.model_dump(include=set(_REFUSED), exclude_defaults=True):
        raise UsageError(f"Tinker cannot honour train.{key}: {_REFUSED[key]}. Remove it.")
    if settings.url:
        os.environ["TINKER_BASE_URL"] = settings.url  # ART gives its client no arguments
    return TinkerDriver(model, settings, learner, run_dir)


class TinkerDriver(ArtDriver):
    _backend: NativeBackend

    def __init__(
        self, model: str, settings: BackendSettings, learner: LearnerSettings, run_dir: Path
    ) -> None:
        client = {"rank": learner.lora_rank, "seed": learner.seed}
        arguments = {"renderer_name": _renderer_of(model), "training_client_args": client}
        config = {"tinker_native_args": arguments}
        backend, capabilities = NativeBackend(run_dir), settings.capabilities
        super().__init__(backend, model, learner, run_dir, capabilities, _internal_config=config)
        self._timeout = settings.timeout

    async def start(self, chat_format: str = AUTO) -> Serving:
        name, is_earlier = self._model.base_model, chat_format in LEFT_TO_THE_SERVER
        async with self._calling("start", UsageError):
            window = await self._context_length()
            # The cookbook also finds the tokenizers of gated models, and those that need code.
            tokenizer = await asyncio.to_thread(get_tokenizer, name)
            template = ChatTemplate(tokenizer, FALLBACK)
            if not is_earlier:
                template = template_of(name, tokenizer, chat_format)
            policy = (await self._register()).policy
        renderer = self._backend.renderer
        stops = [*renderer.get_stop_sequences(), tokenizer.eos_token_id]
        parts = template, frozenset(stop for stop in stops if isinstance(stop, int)), window
        chat = CookbookModel(*parts, renderer) if is_earlier else ChatModel(*parts)
        server = TinkerServer(chat, self._backend)
        self._opened.push_async_callback(server.close)
        chosen = None if is_earlier else template.format
        return Serving(await server.start(), server.api_key, policy, True, chosen)

    async def policy(self, step: int) -> Policy:
        return self._policy_at(step)

    async def train(self, groups: Sequence[Comparison], learning_rate: float) -> Update:
        async with self._calling("train", RunError):
            return await super().train(groups, learning_rate)

    async def prune(self, keep: Collection[int]) -> None:
        async with self._calling("release old checkpoints", RunError):
            await super().prune(keep)

    async def _context_length(self) -> int:
        """Raises `UsageError` unless Tinker trains the model."""
        client = tinker.ServiceClient()
        # Connecting blocks, and the SDK goes on trying for longer than any deadline of ours.
        offered = await asyncio.to_thread(client.get_server_capabilities)
        await end_session(client)
        trained = {
            m.model_name or "": m for m in offered.supported_models if m.trainable is not False
        }
        if self._model.base_model not in trained:
            raise UsageError(
                f"Tinker does not train {self._model.base_model}. Set `model` to one of these: "
                f"{', '.join(sorted(trained))}."
            )
        return trained[self._model.base_model].max_context_length or sys.maxsize

    @asynccontextmanager
    async def _calling(self, verb: str, failure: type[RftError]) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except TimeoutError:
            raise failure(
                f"Tinker did not {verb} within {self._timeout:g} s. Check the service and your "
                "balance, or raise backend.timeout. Then run the same command."
            ) from None
        except (tinker.AuthenticationError, tinker.PermissionDeniedError) as error:
            raise failure(
                f"Tinker refused the key in TINKER_API_KEY: {without_key(error)}"
            ) from None
        except (tinker.TinkerError, ValueError, OSError) as error:
            raise failure(
                f"Tinker could not {verb}: {without_key(error)}\n"
                "Once that is mended, run the same command."
            ) from None


def _renderer_of(model: str) -> str:
    try:
        with redirect_stdout(None):  # a page of advice about ART's own Python interface
            return get_renderer_name(model)
    except ValueError:
        raise UsageError(
            f"ART knows no chat format for {model} on Tinker. Set `model` to the Hugging Face "
            "name of a Qwen3, Llama, DeepSeek-V3, Kimi-K2 or gpt-oss model that Tinker offers."
        ) from None
