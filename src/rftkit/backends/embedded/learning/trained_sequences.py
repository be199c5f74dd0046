"""What a batch trains: token sequences, each with its sampled positions and its advantage."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import art
from art.preprocessing.tokenize import tokenize_trajectory_groups

from rftkit.backends.embedded.sampling.distribution import Distribution
from rftkit.backends.serving.grammar import Grammars
from rftkit.errors import RunError
from rftkit.records import Comparison, Json
from rftkit.rewards.advantages import advantages
from rftkit.store.sequences import continued, tokens_of

_EPSILON = 1e-6  # ART's, added to a rollout's count of tokens
# About what the one success in a group of five gets.
_LESSON_ADVANTAGE = 2.0

EncodedTurn = tuple[list[int], list[int]]
"""A prompt's tokens, and those of a reply to imitate."""


@dataclass
class TrainedSequence:
    """A sequence to train on. `drawn_from` and `logprobs` are those of its sampled positions."""

    tokens: Sequence[int]
    advantage: float
    weight: float
    drawn_from: dict[int, Distribution] = field(default_factory=dict)
    logprobs: list[float] = field(default_factory=list)


def from_turns(group: Comparison, grammars: Grammars) -> Iterator[TrainedSequence]:
    """A group's sequences, from its token ids: ART's tokeniser would copy every turn's prompt."""
    rewards = [member.reward for member in group]
    for (turns, _), advantage in zip(group, advantages(rewards), strict=True):
        if not advantage:
            continue
        weight = 1 / (sum(len(turn.token_ids) for turn in turns) + _EPSILON)
        sequences: dict[int, TrainedSequence] = {}
        for index, (turn, parent) in enumerate(zip(turns, continued(turns), strict=True)):
            new = TrainedSequence((), advantage, weight)
            sequence = sequences[index] = new if parent is None else sequences.pop(parent)
            sequence.tokens = tokens_of(turn)
            drawn = _distributions(turn.request, turn.prompt_token_ids, turn.token_ids, grammars)
            sequence.drawn_from.update(enumerate(drawn, len(turn.prompt_token_ids)))
            sequence.logprobs += turn.logprobs
        yield from sequences.values()


def from_text(turns: Iterable[EncodedTurn]) -> Iterator[TrainedSequence]:
    """The sequences of replies that the model did not sample.

    ART's loss gives a token with no logprob a ratio of 1, which makes its gradient the
    cross-entropy's.
    """
    turns = list(turns)
    weight = 1 / (sum(len(reply) for _, reply in turns) + _EPSILON)
    for prompt, reply in turns:
        positions = range(len(prompt), len(prompt) + len(reply))
        drawn_from = dict.fromkeys(positions, Distribution())
        logprobs = [math.nan] * len(reply)
        yield TrainedSequence(prompt + reply, _LESSON_ADVANTAGE, weight, drawn_from, logprobs)


def from_art(
    group: art.TrajectoryGroup, tokenizer: Any, grammars: Grammars
) -> Iterator[TrainedSequence]:
    """The sequences of one of ART's groups, as ART's tokeniser finds them."""
    for result in tokenize_trajectory_groups(
        tokenizer, [group], allow_training_without_logprobs=False, scale_rewards=True
    ):
        drawn_from: dict[int, Distribution] = {}
        for exchange in result.trajectory.exchanges.chat_completions:
            request: Any = exchange.request
            response: Any = exchange.response
            for choice in response.choices:
                prompt = getattr(choice, "prompt_token_ids", None) or response.prompt_token_ids
                whole = prompt + choice.token_ids
                if result.token_ids[: len(whole)] == whole:
                    drawn = _distributions(request, prompt, choice.token_ids, grammars)
                    drawn_from.update(enumerate(drawn, len(prompt)))
        trained = [position for position, mask in enumerate(result.assistant_mask) if mask]
        if not drawn_from.keys() >= set(trained):
            raise RunError(
                "A token to be trained does not follow the prompt that it was sampled "
                "under. Trajectories must hold chat exchanges with exact token ids."
            )
        yield TrainedSequence(
            result.token_ids,
            result.advantage,
            result.weight,
            {position: drawn_from[position] for position in trained},
            [result.logprobs[position] for position in trained],
        )


def _distributions(
    request: Json, prompt: Sequence[int], tokens: list[int], grammars: Grammars
) -> Iterator[Distribution]:
    """What each token of a reply was drawn from, going by its request."""
    matcher = grammars.matcher(request, prompt)
    plain = Distribution(request.get("temperature", 1.0), request.get("top_p", 1.0))
    for token in tokens:
        allowed = matcher.compute_bitmask() if matcher else None
        if allowed and not allowed[token // 8] >> token % 8 & 1:
            # A resumed run may hold turns from 0.1.0, which did not enforce `strict`.
            allowed = matcher = None
        yield plain._replace(allowed=allowed) if allowed else plain
        if matcher:
            matcher.consume_token(token)
