"""Our chat route on Tinker's sampler, which takes token ids but no grammar."""

import re

import tinker

from rftkit.backends.serving.chat_model import ChatModel
from rftkit.backends.serving.sampler import Drawn, Job, SamplingFailed
from rftkit.backends.serving.server import ChatServer
from rftkit.backends.tinker.backend import NativeBackend, without_key
from rftkit.chat.formats import BadRequest
from rftkit.records import Json

_NOT_STRICT = (
    "A tool's `strict` is not enforced: Tinker has no grammars. Check a call's arguments in the "
    "agent."
)
_OVERFLOW = re.compile(r"context window: (\d+)[^>]*> (\d+)")


class TinkerServer(ChatServer):
    def __init__(self, model: ChatModel, backend: NativeBackend) -> None:
        super().__init__(model, _NoGrammars(), _TinkerSampler(backend))

    async def answer(self, body: Json, key: str | None) -> Json:
        completion = await super().answer(body, key)
        if any(tool["function"].get("strict") for tool in body.get("tools") or ()):
            completion["rftkit_warnings"] = [_NOT_STRICT]
        return completion


class _NoGrammars:
    @property
    def markers(self) -> list[str]:
        return []

    def matcher(self, request: Json, prompt: list[int], dropped: set[str]) -> None:
        if request.get("tool_choice", "auto") not in ("auto", "none"):
            raise _refusal("tool_choice")
        if (request.get("response_format") or {}).get("type", "text") != "text":
            raise _refusal("response_format")


class _TinkerSampler:
    def __init__(self, backend: NativeBackend) -> None:
        self._backend = backend

    async def draw(self, job: Job) -> Drawn:
        if job.top_logprobs:
            raise _refusal("top_logprobs")
        options = tinker.SamplingParams(
            max_tokens=job.max_tokens,
            seed=job.seed,
            temperature=job.temperature,
            top_p=job.top_p,
            stop=sorted(job.end_tokens),
        )
        step = job.model.rpartition("@")[2]
        try:
            client = await self._backend.sampling_client(int(step)) if step.isdecimal() else None
            if client is None:
                raise SamplingFailed(404, f"The model `{job.model}` does not exist.")
            reply = await client.sample_async(tinker.ModelInput.from_ints(job.prompt), 1, options)
        except (tinker.TinkerError, ValueError) as error:
            raise _failure(without_key(error)) from None
        [sequence] = reply.sequences
        if not (sequence.tokens and sequence.logprobs):
            raise SamplingFailed(502, "Tinker returned no tokens or no logprobs.")
        drawn = Drawn()
        # Tinker stops at tokens or at texts, but not at both.
        for token, logprob in zip(sequence.tokens, sequence.logprobs, strict=True):
            drawn.tokens.append(token)
            drawn.logprobs.append(logprob)
            if job.stops(drawn.tokens):
                break
        return drawn


def _refusal(field: str) -> BadRequest:
    return BadRequest(f"The tinker backend cannot honour `{field}`. Remove it.")


def _failure(detail: str) -> SamplingFailed:
    if sizes := _OVERFLOW.search(detail):
        # In vLLM's words, from which the runtime works out a budget that fits.
        limit = f"This model's maximum context length is {sizes[2]} tokens"
        return SamplingFailed(400, f"{limit}, and the prompt has {sizes[1]} input tokens.")
    return SamplingFailed(400 if "context window" in detail else 502, f"Tinker failed: {detail}")
