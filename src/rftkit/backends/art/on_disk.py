"""Drives an ART backend that writes adapters, and makes each of them a checkpoint of the run.

ART writes a step's files one by one, in a folder of its own. Our copy is whole or absent, and it is
what `best`, `latest`, the mirror and `rftkit eval` read.
"""

import io
import json
import os
import shutil
from collections.abc import Awaitable, Collection, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from art.utils.output_dirs import get_model_dir, get_step_checkpoint_dir

from rftkit.backends.art_driver import ArtDriver
from rftkit.backends.checkpoints import Checkpoints
from rftkit.backends.integrity import ADAPTER_FILES, TEMPLATE_FILE
from rftkit.backends.protocol import Serving, Update
from rftkit.backends.serving.chat_model import ChatModel, load_config
from rftkit.backends.serving.completions import CompletionsSampler
from rftkit.backends.serving.connection import Connection
from rftkit.backends.serving.grammar import Grammars
from rftkit.backends.serving.loopback import ChatRoute
from rftkit.backends.serving.server import ChatServer
from rftkit.backends.settings import BackendSettings, LearnerSettings
from rftkit.backends.starting_point import template_in
from rftkit.chat.formats import AUTO
from rftkit.errors import UsageError
from rftkit.records import Comparison, Policy, SupervisedBatch

_CONFIG, _WEIGHTS = ADAPTER_FILES


def art_folder(run_dir: Path) -> Path:
    """ART's folder in the run. It is absolute, since ART's server has another working folder."""
    return run_dir.resolve() / "art"


class OnDiskDriver(ArtDriver):
    def __init__(
        self,
        backend: Any,
        model: str,
        settings: BackendSettings,
        learner: LearnerSettings,
        run_dir: Path,
        config: Any,
    ) -> None:
        # With this key, ART would open a run at Weights & Biases that nobody asked for.
        os.environ.pop("WANDB_API_KEY", None)
        lora = {"rank": learner.lora_rank, "alpha": learner.lora_alpha}
        super().__init__(
            backend,
            model,
            learner,
            run_dir,
            settings.capabilities,
            run_name="policy",
            lora_config={**lora, "random_state": learner.seed % 2**32},
            _internal_config=config,
        )
        self._learner, self._checkpoints = learner, Checkpoints(run_dir)
        self._max_context = settings.max_context
        self._folder = Path(get_model_dir(self._model, str(art_folder(run_dir))))

    async def start(self, chat_format: str = AUTO) -> Serving:
        self._template = None
        if steps := self._checkpoints.steps():
            self._template = template_in(self._checkpoints.path(steps[-1]))
        else:
            shutil.rmtree(self._folder, ignore_errors=True)
            if self._learner.init_adapter:
                self._copy_adapter(Path(self._learner.init_adapter), self._art_checkpoint(0))
                self._template = template_in(Path(self._learner.init_adapter))
        serving = await super().start(chat_format)
        self._step = serving.policy.step
        self._save_checkpoint()
        return serving

    def _load_chat(self, chat_format: str, own_template: str | None = None) -> ChatModel:
        chat = super()._load_chat(chat_format, self._template)
        return replace(chat, window=self._max_context or chat.window)  # ART's rows may be longer

    async def _chat_route(self, connection: Connection, policy: Policy) -> ChatRoute:
        """ART's server is a vLLM, so it takes token ids."""
        chat = self._chat
        vocabulary = load_config(self._model.base_model).get_text_config().vocab_size
        grammars = Grammars(chat.template, vocabulary, chat.end_tokens)
        return ChatServer(chat, grammars, CompletionsSampler(connection))

    async def train(self, groups: Sequence[Comparison], learning_rate: float) -> Update:
        self._checkpoints.ownership.check()
        return await self._saved(super().train(groups, learning_rate))

    async def train_supervised(self, batches: Sequence[SupervisedBatch]) -> Update:
        self._checkpoints.ownership.check()
        return await self._saved(super().train_supervised(batches))

    async def _saved(self, training: Awaitable[Update]) -> Update:
        with redirect_stdout(io.StringIO()):  # ART's remarks would break up the progress display
            update = await training
        self._step = update.policy.step
        await self._wait_until_saved()
        self._save_checkpoint()
        return update

    async def prune(self, keep: Collection[int]) -> None:
        self._checkpoints.ownership.check()
        with redirect_stdout(io.StringIO()):
            await super().prune({*keep, self._step})
        self._checkpoints.keep_only({*keep, self._step})

    async def _wait_until_saved(self) -> None:
        """Wait until ART has the newest step on disk."""

    def _files(self) -> list[Path]:
        """What goes into the newest step's checkpoint."""
        return [self._art_checkpoint(self._step) / name for name in ADAPTER_FILES]

    def _art_checkpoint(self, step: int) -> Path:
        return Path(get_step_checkpoint_dir(str(self._folder), step))

    def _save_checkpoint(self) -> None:
        if self._step not in self._checkpoints.steps():
            with self._checkpoints.writing(self._step) as folder:
                for path in self._files():
                    shutil.copy(path, folder)
                if self._template:
                    (folder / TEMPLATE_FILE).write_text(self._template, encoding="utf-8")

    def _copy_adapter(self, source: Path, target: Path) -> None:
        """Copy an adapter to where ART looks for it."""
        try:
            config = json.loads((source / _CONFIG).read_bytes())
            rank, alpha = config["r"], config["lora_alpha"]
            target.mkdir(parents=True)
            shutil.copy(source / _WEIGHTS, target)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise UsageError(f"Cannot use {source} as a PEFT adapter: {error}") from None
        if (rank, alpha) != (self._learner.lora_rank, self._learner.lora_alpha):
            raise UsageError(
                f"The adapter in {source} has rank {rank} and alpha {alpha}. "
                "Set train.lora_rank and train.lora_alpha to match."
            )
        # Unsloth loads the model named here, which may be a folder on some other machine.
        config["base_model_name_or_path"] = self._model.base_model
        (target / _CONFIG).write_text(json.dumps(config))
