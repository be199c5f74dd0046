"""The engine behind vLLM's chat route, on loopback and under a key."""

import asyncio
import hmac
import logging
import random
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

import orjson
from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from rftkit.backends.embedded.model.devices import is_out_of_memory
from rftkit.backends.embedded.model.limits import MEMORY_ADVICE
from rftkit.backends.embedded.model.runner import Context, LoadedModel
from rftkit.backends.embedded.sampling.distribution import Distribution
from rftkit.backends.embedded.sampling.engine import Engine, Generation
from rftkit.backends.embedded.sampling.grammar import Grammars
from rftkit.chat import json_schema
from rftkit.chat.formats import BadRequest
from rftkit.records import Json

logger = logging.getLogger(__name__)

_MAX_BODY_BYTES = 64 << 20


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

    @property
    def stop_texts(self) -> list[str]:
        texts = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [text for text in texts if text]


class ChatServer:
    """Serves chat completions. `step_of` gives the policy step of a model name, if it has one."""

    def __init__(
        self,
        engine: Engine,
        model: LoadedModel,
        grammars: Grammars,
        step_of: Callable[[str], int | None],
        seed: int,
    ) -> None:
        self._engine, self._model, self._grammars = engine, model, grammars
        self._step_of, self._seed = step_of, seed
        self._template = model.template
        self._random = random.Random(seed)
        self.api_key = secrets.token_urlsafe(24)

    async def start(self) -> str:
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_post("/v1/chat/completions", self._handle)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _handle(self, http: web.Request) -> web.Response:
        presented = http.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(presented, f"Bearer {self.api_key}".encode()):
            return _error(401, "The API key is wrong.")
        try:
            body = orjson.loads(await http.read())
            request = _ChatRequest.model_validate(body)
            if (step := self._step_of(request.model)) is None:
                return _error(404, f"The model `{request.model}` does not exist.")
            dropped: set[str] = set()
            generation = self._prepare(request, step, http.headers.get("X-Rftkit-Sample-Key"))
            generation.matcher = self._grammars.matcher(body, generation.context.tokens, dropped)
        except (BadRequest, ValidationError, orjson.JSONDecodeError) as error:
            return _error(400, str(error))
        except (KeyError, TypeError, AttributeError) as error:
            return _error(400, f"The messages, tools or response_format are malformed: {error!r}")
        prompt = list(generation.context.tokens)
        self._engine.generate(generation)
        try:
            reason = await asyncio.wrap_future(generation.done)
        except BadRequest as error:
            return _error(400, str(error))
        except Exception as error:  # the engine lives on, so the caller should hear why
            if is_out_of_memory(error):
                return _error(500, f"Sampling ran out of memory. {MEMORY_ADVICE}")
            logger.exception("Sampling failed")
            return _error(500, f"Sampling failed: {error}")
        warnings = {"rftkit_warnings": [json_schema.partly_enforced(dropped)]} if dropped else {}
        return _json(200, self._completion(request, prompt, generation, reason) | warnings)

    def _prepare(self, request: _ChatRequest, step: int, key: str | None) -> Generation:
        if request.top_logprobs:
            raise BadRequest("The embedded backend cannot honour `top_logprobs`. Remove it.")
        prompt = self._template.prompt(
            request.messages,
            request.tools,
            request.chat_template_kwargs,
            request.continue_final_message,
        )
        room = self._model.window - len(prompt)
        if room < 1:
            raise BadRequest(
                f"This model's maximum context length is {self._model.window} tokens. "
                f"However, your request has {len(prompt)} input tokens."
            )
        # A stream of its own makes a reply independent of what else is in the batch.
        seed = f"{self._seed}/{key}" if key else request.seed
        return Generation(
            Context(prompt, step),
            Distribution(request.temperature, request.top_p),
            min(request.max_completion_tokens or request.max_tokens or room, room),
            random.Random(self._random.getrandbits(64) if seed is None else seed),
            partial(self._stops, request.stop_texts),
        )

    def _stops(self, texts: list[str], tokens: list[int]) -> bool:
        if tokens[-1] in self._model.end_tokens:
            return True
        # A token holds at least one byte, so this many cover the text and what leads into it.
        return any(text in self._template.text(tokens[-len(text.encode()) - 1 :]) for text in texts)

    def _spelled(self, token: int, request: _ChatRequest) -> Json:
        if request.return_tokens_as_token_ids:
            return {"token": f"token_id:{token}", "bytes": None}
        text = self._model.tokenizer.decode([token])
        return {"token": text, "bytes": list(text.encode())}

    def _completion(
        self, request: _ChatRequest, prompt: list[int], generation: Generation, reason: str
    ) -> Json:
        tokens = generation.tokens
        text = self._template.text(tokens[:-1] if tokens[-1] in self._model.end_tokens else tokens)
        stop = min(
            (each for each in request.stop_texts if each in text), key=text.index, default=None
        )
        text = text.partition(stop)[0] if stop else text
        tools = None if request.tool_choice == "none" else request.tools
        content, reasoning, calls = self._template.parse(prompt, text, tools)
        message: Json = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
            reason = "tool_calls" if reason == "stop" else reason
        logprobs: list[Json] = [
            {**self._spelled(token, request), "logprob": logprob, "top_logprobs": []}
            for token, logprob in zip(tokens, generation.logprobs, strict=True)
        ]
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": reason,
            "stop_reason": stop,
            "token_ids": tokens,
            "logprobs": {"content": logprobs},
        }
        return {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.model,
            "choices": [choice],
            "prompt_token_ids": prompt,
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": len(tokens),
                "total_tokens": len(prompt) + len(tokens),
            },
        }


def _json(status: int, body: Json) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(body), content_type="application/json")


def _error(status: int, message: str) -> web.Response:
    kind = {400: "BadRequestError", 401: "AuthenticationError", 404: "NotFoundError"}
    error = {"message": message, "type": kind.get(status, "InternalServerError"), "code": status}
    return _json(status, {"error": {**error, "param": None}})
