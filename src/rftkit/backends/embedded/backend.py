"""The embedded backend as an `art.Backend`: it joins the server, the engine and the learner."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NoReturn, TypeVar

import art
import torch
from art.adapter_leases import pin_inference_step, pinned_inference_step
from transformers.utils.logging import disable_progress_bar

from rftkit.backends.checkpoints import Checkpoints
from rftkit.backends.embedded.learning.batch import TokenBatch
from rftkit.backends.embedded.learning.learner import Learner
from rftkit.backends.embedded.learning.supervised import CrossEntropy, replies_of
from rftkit.backends.embedded.loading import load_model
from rftkit.backends.embedded.model.devices import is_fault, is_out_of_memory
from rftkit.backends.embedded.model.memory_plan import MemoryPlan
from rftkit.backends.embedded.sampling.engine import Engine
from rftkit.backends.embedded.sampling.engine_sampler import EngineSampler
from rftkit.backends.protocol import UpdateSize
from rftkit.backends.serving.chat_model import ChatModel, load_template
from rftkit.backends.serving.grammar import Grammars
from rftkit.backends.serving.server import ChatServer
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.backends.starting_point import StartingPoint
from rftkit.chat.formats import AUTO, ChatFormat
from rftkit.chat.templates import ChatTemplate
from rftkit.errors import RunError, UsageError
from rftkit.records import Comparison, Lesson, SupervisedBatch, SupervisedTurn

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Of a sized update's PPO loss. The wider top lets a rare good token grow, as in DAPO.
_CLIP_LOW, _CLIP_HIGH = 0.2, 0.28


class EmbeddedBackend:
    """Serves and trains one model, going on from the newest checkpoint in `run_dir`."""

    plan: MemoryPlan | None = None
    """To be set before it loads, if the model shares its device."""
    template: ChatTemplate | None = None

    def __init__(self, run_dir: Path, settings: BackendSettings, learner: LearnerSettings) -> None:
        self._checkpoints = Checkpoints(run_dir)
        self._settings, self._learner_settings = settings, learner
        self._engine = Engine(settings.threads)
        self._server: ChatServer | None = None
        self._leases: Counter[int] = Counter()

    def choose_chat_format(self, model: str, name: str) -> ChatFormat:
        """Read the tokenizer and what the run starts from, before the weights, and only once."""
        if self.template is None:
            self.start = StartingPoint.of(model, self._learner_settings, self._checkpoints)
            self.template = load_template(self.start.base, name, self.start.template)
            logger.info("%s", self.template.format)
        return self.template.format

    async def register(self, model: Any) -> None:
        self._name: str = model.name
        self.choose_chat_format(model.base_model, AUTO)
        await self.load()
        logger.info("%s", self._model.lora.description)

    async def load(self) -> None:
        try:
            await self._call(self._load)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UsageError(
                f"The device ran out of memory while {self.start.base} was loading. Stop what "
                "else is using it, or use a smaller model or another backend.device."
            ) from None

    async def _prepare_backend_for_training(self, model: Any, config: object) -> tuple[str, str]:
        self._engine.serve(self._model.runner.decoder, self._learner.select)
        sampler = EngineSampler(self._engine, self._step_of, self._learner_settings.seed)
        self._server = ChatServer(self.chat, self.grammars, sampler)
        return await self._server.start(), self._server.api_key

    def _model_inference_name(self, model: Any, step: int | None = None) -> str:
        choices = step, pinned_inference_step(self._name), self._learner.step
        return f"{self._name}@{next(choice for choice in choices if choice is not None)}"

    async def _get_step(self, model: Any) -> int:
        return self._learner.step

    async def train(
        self,
        model: Any,
        trajectory_groups: Iterable[art.TrajectoryGroup | Comparison],
        *,
        learning_rate: float,
        loss_fn: Literal["cispo", "ppo"] | None = None,
        importance_sampling_level: Literal["token", "sequence"] = "token",
        epsilon: float | None = None,
        epsilon_high: float | None = None,
        kl_penalty_coef: float = 0.0,
        kl_penalty_reference_step: int | None = None,
        size: UpdateSize | None = None,
        lessons: Sequence[Lesson] = (),
    ) -> art.LocalTrainResult:
        """One update. With nothing to learn from, the step stays as it is."""
        size = size or UpdateSize(learning_rate)
        options: art.dev.TrainConfig = {
            "ppo": loss_fn == "ppo",
            "importance_sampling_level": importance_sampling_level,
            "kl_penalty_coef": kl_penalty_coef,
        }
        if loss_fn is None and size.target is not None:
            # CISPO's gradient never stops, so more passes would only make one longer step.
            options |= {"ppo": True, "epsilon": _CLIP_LOW, "epsilon_high": _CLIP_HIGH}
        if epsilon is not None:
            options["epsilon"] = epsilon
        if epsilon_high is not None:
            options["epsilon_high"] = epsilon_high
        self._learner.reference_step = kl_penalty_reference_step
        metrics = await self._call(self._train, list(trajectory_groups), lessons, size, options)
        step = self._learner.step
        return art.LocalTrainResult(step, metrics, str(self._checkpoints.path(step)))

    def _supports_concurrent_training_and_inference(self, model: Any) -> bool:
        return True

    async def turn_problems(self, turns: Sequence[SupervisedTurn]) -> list[str | None]:
        return await self._call(list, map(self.chat.problem_of, turns))

    async def train_supervised(self, batches: Sequence[SupervisedBatch]) -> dict[str, float]:
        return await self._call(self._train_supervised, batches)

    async def supervised_loss(self, turns: Sequence[SupervisedTurn]) -> float:
        return await self._call(self._supervised_loss, turns)

    async def go_back(self, step: int) -> int:
        await self._call(self._learner.go_back, step)
        return self._learner.step

    def _train_sft(self, *arguments: object, **options: object) -> AsyncIterator[dict[str, float]]:
        raise NotImplementedError("It takes rftkit's own records, in `train_supervised`.")

    @asynccontextmanager
    async def exact_adapter_lease(self, model: Any, step: int) -> AsyncIterator[None]:
        self._leases[step] += 1
        try:
            async with pin_inference_step(self._name, step):
                yield
        finally:
            self._leases -= Counter([step])

    async def _delete_checkpoint_files(self, model: Any, steps_to_keep: list[int]) -> None:
        await self._call(self._learner.prune, [*steps_to_keep, *self._leases])

    async def watch_device(self) -> NoReturn:
        raise _failed(await asyncio.shield(asyncio.wrap_future(self._engine.fault)))

    async def close(self) -> None:
        if self._server:
            await self._server.close()
        await asyncio.to_thread(self._engine.close)

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.wrap_future(self._engine.call(function, *arguments))
        except RuntimeError as error:
            if is_fault(error):
                raise _failed(error) from None
            raise

    def _load(self) -> None:
        disable_progress_bar()
        start = self.start
        model = load_model(start.base, self._settings, start.learner, self.plan, self.template)
        self._model, self.width = model, model.width
        self.grammars = Grammars(model.template, model.vocabulary, model.end_tokens)
        self.chat = ChatModel(model.template, model.end_tokens, model.window)
        self._learner = Learner(model, self._checkpoints, start)

    def _train(
        self,
        groups: list[art.TrajectoryGroup | Comparison],
        lessons: Sequence[Lesson],
        size: UpdateSize,
        options: art.dev.TrainConfig,
    ) -> dict[str, float]:
        encoded = [list(map(self.chat.tokens_of, lesson)) for lesson in lessons]
        by_token = size.target is not None
        batch = TokenBatch(groups, self._model.tokenizer, self.grammars, options, encoded, by_token)
        if not batch:
            return {"trained_tokens": 0}
        metrics = self._learner.update(batch, size)
        if self._server:
            self._engine.reset_cache_if_idle()
        return metrics

    def _train_supervised(self, batches: Sequence[SupervisedBatch]) -> dict[str, float]:
        def encoded() -> Iterator[tuple[CrossEntropy, float]]:
            for turns, rate in batches:
                self._engine.threads.adjust()  # or a busy moment would slow the whole step
                yield CrossEntropy(map(self.chat.tokens_of, turns)), rate

        metrics = self._learner.imitate(encoded())
        if self._server:
            self._engine.reset_cache_if_idle()
        return metrics

    def _supervised_loss(self, turns: Sequence[SupervisedTurn]) -> float:
        return -fmean(self._learner.score(replies_of(map(self.chat.tokens_of, turns))))

    def _step_of(self, name: str) -> int | None:
        return {f"{self._name}@{step}": step for step in self._learner.steps}.get(name)


def _failed(fault: Exception) -> RunError:
    cause = str(fault).strip().partition("\n")[0].rstrip(".")
    return RunError(
        f"The device failed: {cause}. Check it with nvidia-smi, and that this build of torch "
        f"({torch.__version__}) supports it."
    )
