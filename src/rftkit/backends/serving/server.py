"""Answers chat requests in the model's own format, from a sampler that sees only token ids."""

from functools import partial
from typing import Literal, Protocol

from pydantic import BaseModel, Field

from rftkit.backends.serving.chat_model import ChatModel, stop_texts
from rftkit.backends.serving.loopback import ChatRoute
from rftkit.backends.serving.sampler import Drawn, Job, Matcher, Sampler
from rftkit.chat import json_schema
from rftkit.chat.formats import BadRequest
from rftkit.chat.messages import chat_completion
from rftkit.records import Json


class Constraints(Protocol):
    """`Grammars`, or what stands in their place for a sampler that can apply none."""

    @property
    def markers(self) -> list[str]:
        """The texts after which a matcher's rule may change."""

    def matcher(self, request: Json, prompt: list[int], dropped: set[str], /) -> Matcher | None: ...


class _ChatRequest(BaseModel):
    model: str
    messages: list[Json] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_p: float = Field(default=1.0, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: str | list[str] | None = None
    seed: int | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    top_logprobs: int | None = None
    return_tokens_as_token_ids: bool = True
    n: Literal[1] = 1
    stream: Literal[False] = False


class ChatServer(ChatRoute):
    def __init__(self, model: ChatModel, constraints: Constraints, sampler: Sampler) -> None:
        super().__init__()
        self._model, self._constraints, self._sampler = model, constraints, sampler

    async def answer(self, body: Json, key: str | None) -> Json:
        request = _ChatRequest.model_validate(body)
        dropped: set[str] = set()
        try:
            job = self._job(request, body, key, dropped)
        except (KeyError, TypeError, AttributeError) as error:
            raise BadRequest(
                f"The messages, tools or response_format are malformed: {error!r}"
            ) from None
        completion = self._completion(request, body, job.prompt, await self._sampler.draw(job))
        if dropped:
            completion["rftkit_warnings"] = [json_schema.partly_enforced(dropped)]
        return completion

    def _job(self, request: _ChatRequest, body: Json, key: str | None, dropped: set[str]) -> Job:
        model = self._model
        prompt = model.prompt(body)
        room = model.window - len(prompt)
        if room < 1:
            raise BadRequest(
                f"This model's maximum context length is {model.window} tokens. "
                f"However, your request has {len(prompt)} input tokens."
            )
        matcher = self._constraints.matcher(body, prompt, dropped)
        texts = stop_texts(body)
        return Job(
            model=request.model,
            prompt=prompt,
            temperature=request.temperature,
            top_p=request.top_p,
            max_tokens=min(request.max_completion_tokens or request.max_tokens or room, room),
            stops=partial(model.stops, texts),
            end_tokens=model.end_tokens,
            pauses=[*self._constraints.markers, *texts] if matcher else texts,
            matcher=matcher,
            top_logprobs=request.top_logprobs or 0,
            key=key,
            seed=request.seed,
        )

    def _scored(self, token: int, logprob: float, request: _ChatRequest) -> Json:
        if request.return_tokens_as_token_ids:
            return {"token": f"token_id:{token}", "bytes": None, "logprob": logprob}
        text = self._model.template.tokenizer.decode([token])
        return {"token": text, "bytes": list(text.encode()), "logprob": logprob}

    def _completion(
        self, request: _ChatRequest, body: Json, prompt: list[int], drawn: Drawn
    ) -> Json:
        tokens = drawn.tokens
        logprobs = [
            {**self._scored(token, logprob, request), "top_logprobs": []}
            for token, logprob in zip(tokens, drawn.logprobs, strict=True)
        ]
        for entry, rivals in zip(logprobs, drawn.likeliest, strict=False):
            entry["top_logprobs"] = [self._scored(*rival, request) for rival in rivals.items()]
        choice = {
            "index": 0,
            **self._model.read(body, prompt, tokens),
            "token_ids": tokens,
            "logprobs": {"content": logprobs},
        }
        completion = chat_completion(request.model, choice, len(prompt), len(tokens))
        return completion | {"prompt_token_ids": prompt}
