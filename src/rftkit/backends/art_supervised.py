"""A warm start on an `art.Backend`, under the prompts that the model will be served."""

from collections.abc import AsyncIterator, Callable, Sequence
from copy import copy
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import art
from art.utils.model_config import get_instruction_response_parts
from art_inference.chat_template import (
    configure_preserved_thinking_chat_template,
    default_chat_template_kwargs_for_tokenizer,
    normalize_tool_call_arguments_for_chat_template,
)
from jinja2 import TemplateError

from rftkit.backends.art_contracts import ImitatesMessages, ImitatesTokens
from rftkit.backends.serving.chat_model import ChatModel
from rftkit.errors import UsageError
from rftkit.records import Json, SupervisedBatch, SupervisedTurn

_UNTRAINED = -100
_OTHER_TOKENS = "ART would train it on other tokens than the model is served"
_USE_ANOTHER = 'Remove [warm_start], or use backend.kind = "vllm".'


class TokenImitation:
    """Gives ART's model service our own token ids, so that ART's tokeniser has no part in it."""

    def __init__(self, backend: ImitatesTokens, model: Any, chat: ChatModel) -> None:
        self._backend, self._model, self._chat = backend, model, chat

    async def turn_problems(self, turns: Sequence[SupervisedTurn]) -> list[str | None]:
        return list(map(self._chat.problem_of, turns))

    async def train(self, batches: Sequence[SupervisedBatch]) -> dict[str, float]:
        encoded = list(map(self._encoded, batches))
        config = art.TrainSFTConfig(
            learning_rate=[batch.learning_rate for batch in batches],
            batch_size=max(len(batch.turns) for batch in batches),
        )
        service = await self._backend._get_service(self._model)
        results = await _results(self._backend, partial(service.train_sft, encoded, config, False))
        return _metrics(results, sum(batch.num_trainable_tokens for batch in encoded))

    def _encoded(self, batch: SupervisedBatch) -> Any:
        # Both need torch, which `art-serverless` is installed without.
        import torch
        from art.preprocessing.tokenize import SFTBatch

        pairs = list(map(self._chat.tokens_of, batch.turns))
        tensors = [
            {
                "input_ids": torch.tensor([prompt + reply]),
                "attention_mask": torch.ones(1, len(prompt + reply), dtype=torch.long),
                "labels": torch.tensor([[_UNTRAINED] * len(prompt) + reply]),
            }
            for prompt, reply in pairs
        ]
        return SFTBatch(
            trajectory_tensors=tensors,
            learning_rate=batch.learning_rate,
            num_trajectories=len(pairs),
            num_tokens=sum(len(prompt + reply) for prompt, reply in pairs),
            num_trainable_tokens=sum(len(reply) for _, reply in pairs),
        )


class MessageImitation:
    """Gives a backend's `_train_sft` only the turns that ART would tokenise as we do."""

    def __init__(self, backend: ImitatesMessages, model: Any, chat: ChatModel) -> None:
        self._backend, self._model, self._chat = backend, model, chat

    async def turn_problems(self, turns: Sequence[SupervisedTurn]) -> list[str | None]:
        await self.train([])  # which finds whether the backend can
        name = self._model.base_model
        try:
            get_instruction_response_parts(name, self._arts_tokenizer)
        except ValueError:
            raise UsageError(
                f"ART's supervised training does not know the chat template of {name}. "
                f"{_USE_ANOTHER}"
            ) from None
        problems = [self._chat.problem_of(turn) or self._difference(turn) for turn in turns]
        if problems and set(problems) == {_OTHER_TOKENS}:
            raise UsageError(
                f"ART's supervised training would write other prompts or replies for {name} than "
                f"its server does. {self._advice()}"
            )
        return problems

    async def train(self, batches: Sequence[SupervisedBatch]) -> dict[str, float]:
        turns = [turn for batch in batches for turn in batch.turns]
        # Its batches all have one size.
        size = round(len(turns) / len(batches)) if batches else 1
        rates = [batch.learning_rate for batch in batches for _ in batch.turns][::size]
        # ART trains either every assistant message, worked examples included, or only the last.
        config = art.TrainSFTConfig(
            learning_rate=rates or 0, batch_size=size, assistant_turns="last"
        )
        trajectories = list(map(self._trajectory, turns))
        training = partial(self._backend._train_sft, self._model, trajectories, config, {})
        results = await _results(self._backend, training)
        if not results:
            return {"dropped_turns": len(turns)}
        dropped = results[-1].get("data/step_num_dropped_trajectories", 0)
        tokens = results[-1].get("data/step_trainable_assistant_tokens", 0)
        return _metrics(results, tokens) | {"dropped_turns": dropped}

    def _trajectory(self, turn: SupervisedTurn) -> art.Trajectory:
        template, reply = self._chat.template, turn.reply
        prompt = template.prompt(turn.messages, turn.tools, turn.variables)
        if template.thought_after(prompt) == "ruled out":
            reply = {key: value for key, value in reply.items() if not key.startswith("reasoning")}
        messages: Any = template.format.adapted([*turn.messages, reply])
        tools: Any = turn.tools
        return art.Trajectory(messages_and_choices=messages, tools=tools)

    def _difference(self, turn: SupervisedTurn) -> str | None:
        """ART's own function for this needs torch, so its few steps are taken here."""
        tokenizer, template = self._arts_tokenizer, self._chat.template
        try:
            trajectory = self._trajectory(turn)
            messages: Any = trajectory.messages()
            messages = normalize_tool_call_arguments_for_chat_template(
                messages, tokenizer.chat_template
            )
            options = {"tools": trajectory.tools, "tokenize": False, **self._arts_variables}
            start = tokenizer.apply_chat_template(
                messages[:-1], add_generation_prompt=True, **options
            )
            whole = tokenizer.apply_chat_template(messages, **options)
        except (TemplateError, TypeError, ValueError):
            return _OTHER_TOKENS
        prompt, reply = self._chat.tokens_of(turn)
        written = template.encode(whole.removeprefix(start))
        is_same = template.encode(start) == prompt and written[: len(reply)] == reply
        return None if is_same else _OTHER_TOKENS

    def _advice(self) -> str:
        if "enable_thinking" not in self._arts_variables:
            return _USE_ANOTHER
        return (
            "It turns thinking off, so set model_options.chat_template_kwargs = "
            '{ enable_thinking = false }, or use backend.kind = "vllm".'
        )

    @cached_property
    def _arts_tokenizer(self) -> Any:
        return configure_preserved_thinking_chat_template(copy(self._chat.template.tokenizer))

    @cached_property
    def _arts_variables(self) -> Json:
        return default_chat_template_kwargs_for_tokenizer(self._arts_tokenizer)


async def _results(backend: object, training: Callable[[], AsyncIterator[Json]]) -> list[Json]:
    try:
        return [each async for each in training()]
    except NotImplementedError:
        raise UsageError(
            f"{type(backend).__name__} does no supervised training. {_USE_ANOTHER}"
        ) from None


def _metrics(results: list[dict[str, float]], tokens: float) -> dict[str, float]:
    return {
        "loss": fmean(each.get("loss/train", 0) for each in results),
        "optimizer_steps": len(results),
        "trained_tokens": tokens,
    }
