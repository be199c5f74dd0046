"""The small model as it is deployed: an OpenAI-compatible server that `--endpoint` names."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from rftkit.console import one_line
from rftkit.errors import RunError, UsageError
from rftkit.keys import read_key
from rftkit.records import Json, Sampling
from rftkit.runtime.errors import UpstreamFailure
from rftkit.runtime.model.outside_model import NotePause, OutsideModel
from rftkit.runtime.model.samples import Sample
from rftkit.runtime.model.upstream import Upstream
from rftkit.sdk.capture.endings import is_whole
from rftkit.sdk.routing import route
from rftkit.sdk.routing.replies import ServerReply, parse_reply

ENDPOINT = "endpoint"

_PROBE = {"messages": [{"role": "user", "content": "Describe your work."}], "max_tokens": 16}


class Deployed(OutsideModel):
    """It stands in for a checkpoint, and so is sampled with the run's settings for evaluation."""

    def __init__(self, url: str, model: str, upstream: Upstream, sampling: Sampling) -> None:
        super().__init__(ENDPOINT)
        self.address = self.url = url
        self.model = model
        self.upstream = upstream
        self.has_logprobs = False
        self._sampling = sampling

    async def probe(self) -> None:
        """Another model may have been put at the same URL, and only its replies can show that."""
        _, reply = await self._ask({**_PROBE, "temperature": 0})
        self.has_logprobs = bool(reply.logprobs)
        rounded = [round(logprob, 2) + 0.0 for logprob in reply.logprobs]
        # Without logprobs, nothing tells one quantisation from another.
        fingerprint = [reply.content, rounded] if rounded else time.time()
        self.identity = [self.url, self.model, fingerprint]

    async def sample(self, request: Json, note_pause: NotePause) -> Sample:
        fields = request | request.get("extra_body", {})
        fields.pop("extra_body", None)
        limits = [fields.pop(name, None) for name in ("max_tokens", "max_completion_tokens")]
        fields["max_tokens"] = min(filter(None, [*limits, self._sampling.max_tokens]))
        fields |= {"temperature": self._sampling.temperature, "top_p": self._sampling.top_p}
        body, reply = await self._ask(fields)
        logprobs = msgspec.json.decode(body)["choices"][0].get("logprobs")
        return Sample(
            request=fields | {"model": self.model},
            content=reply.content,
            reasoning=None,
            tool_calls=[{"id": None, **call} for call in reply.calls],
            finish_reason="stop" if is_whole(reply.ending) else "length",
            stop_reason=reply.stop_text,
            prompt_token_ids=msgspec.Raw(b"[]"),
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            token_ids=[],
            logprobs=reply.logprobs,
            body=msgspec.json.encode({"choices": [{"logprobs": logprobs}]}),
        )

    async def complete(self, request: Json) -> bytes:
        return await self.upstream.complete(request | {"model": self.model})

    async def _ask(self, request: Json) -> tuple[bytes, ServerReply]:
        body = await self.complete(request | {"logprobs": True})
        try:
            return body, parse_reply(body)
        except ValueError as error:
            raise UpstreamFailure(f"The model server answered, but {error}.", 502) from None


@asynccontextmanager
async def deployed_at(url: str | None, sampling: Sampling) -> AsyncIterator[Deployed | None]:
    """The server, once it has answered. It has the name and the key that routing would give it."""
    if url is None:
        yield None
        return
    url = route.base_url(url, "--endpoint")
    upstream = Upstream(url, read_key(route.KEY))
    try:
        try:
            model = os.environ.get(route.MODEL, "").strip() or await _only_model(upstream)
            deployed = Deployed(url, model, upstream, sampling)
            await deployed.probe()
        except UpstreamFailure as error:
            raise RunError(
                f"--endpoint {url} cannot be used. {error.message.rstrip('.')}. If it needs a key "
                f"or a model's name, set {route.KEY} or {route.MODEL}."
            ) from None
        yield deployed
    finally:
        await upstream.close()


async def _only_model(upstream: Upstream) -> str:
    """Of several, the first may well be the base model that an adapter was loaded on."""
    names = await upstream.models()
    if len(names) > 1:
        raise UsageError(
            f"The server has several models: {one_line(', '.join(names[:10]))}. Name the tuned one "
            f"in {route.MODEL}."
        )
    return names[0] if names else ""


def require_logprobs(deployed: Deployed) -> None:
    if not deployed.has_logprobs:
        raise UsageError(
            f"{deployed.url} gives no logprobs, so a cascade could not tell how sure it is. Serve "
            "the model with vLLM, llama.cpp or `rftkit serve`."
        )
