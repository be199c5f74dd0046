"""The embedded backend as a learner alone, for turns that vLLM sampled.

The learner scores a token under its turn's temperature and top-p, and the importance ratio is only
right if the turn's own logprobs mean the same. vLLM's do not in two cases: in its default mode they
come from before temperature and top-p, and in a constrained reply they come from after a grammar
mask that only vLLM knows. The learner scores such turns again before it trains on them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, cast

from rftkit.backends.embedded.backend import EmbeddedBackend
from rftkit.backends.embedded.learning.targets import Targets
from rftkit.backends.embedded.model.devices import release_memory
from rftkit.backends.embedded.sampling.distribution import Distribution
from rftkit.backends.embedded.sampling.grammar import Grammars
from rftkit.records import Json, Turn
from rftkit.store.sequences import tokens_of

# In a rescored turn's request: for each token, itself if the grammar allowed no other, else None.
_FORCED = "rftkit_forced"
_CERTAIN = -1e-6


def needs_rescoring(turn: Turn, processed: bool) -> bool:
    """Whether vLLM's logprobs cannot be used. `processed` ones come after temperature and top-p."""
    distribution = _distribution(turn)
    reshaped = distribution.temperature not in (0, 1) or distribution.top_p < 1
    return _constrained(turn.request) or (reshaped and not processed)


class LearnerOnly(EmbeddedBackend):
    """The embedded backend without its server."""

    async def unload(self) -> None:
        """Free the device. `load` goes on from the newest checkpoint, as a resumed run does."""
        del self._model, self._learner
        await self._call(release_memory)

    async def _delete_checkpoint_files(self, model: Any, steps_to_keep: list[int]) -> None:
        if hasattr(self, "_learner"):
            await super()._delete_checkpoint_files(model, steps_to_keep)
        else:
            await self._call(self._checkpoints.keep_only, steps_to_keep)

    async def rescore(self, turns: Sequence[Turn]) -> list[Turn]:
        """These turns with the logprobs that the newest weights give them."""
        targets = Targets()
        for turn in turns:
            tokens = tokens_of(turn)
            sampled = range(len(turn.prompt_token_ids), len(tokens))
            targets.add(tokens, dict.fromkeys(sampled, _distribution(turn)))
        scores = iter(await self._call(self._learner.score, targets))
        return [_rescored(turn, list(islice(scores, len(turn.token_ids)))) for turn in turns]

    async def _prepare_backend_for_training(self, model: Any, config: object) -> tuple[str, str]:
        return "", ""

    def _load(self) -> None:
        super()._load()
        self._grammars = cast(Grammars, _ForcedTokens())


class _ForcedTokens:
    """In place of our grammars, which are not vLLM's. A forced token gets no gradient."""

    def matcher(self, request: Json, prompt: Sequence[int]) -> "_ForcedTokenMatcher | None":
        return _ForcedTokenMatcher(iter(request[_FORCED])) if _FORCED in request else None


class _ForcedTokenMatcher:
    """A grammar matcher that allows only the forced token where there was one, and else any."""

    def __init__(self, forced: Iterator[int | None]) -> None:
        self._forced = forced
        self._next = next(forced, None)

    def compute_bitmask(self) -> bytes | None:
        if self._next is None:
            return None
        # What is missing from the end of a mask counts as forbidden.
        return bytes(self._next // 8) + bytes([1 << self._next % 8])

    def consume_token(self, token: int) -> bool:
        self._next = next(self._forced, None)
        return True


def _rescored(turn: Turn, scores: list[float]) -> Turn:
    if not _constrained(turn.request):
        return replace(turn, logprobs=scores)
    sampled = zip(turn.token_ids, turn.logprobs, strict=True)
    forced = [token if logprob > _CERTAIN else None for token, logprob in sampled]
    scores = [s if token is None else 0.0 for s, token in zip(scores, forced, strict=True)]
    return replace(turn, logprobs=scores, request={**turn.request, _FORCED: forced})


def _distribution(turn: Turn) -> Distribution:
    return Distribution(turn.request.get("temperature", 1.0), turn.request.get("top_p", 1.0))


def _constrained(request: Json) -> bool:
    choice = request.get("tool_choice") or "auto"
    strict = any(tool["function"].get("strict") for tool in request.get("tools") or ())
    shaped = (request.get("response_format") or {}).get("type", "text") != "text"
    return shaped or (strict if choice == "auto" else choice != "none")
