"""Draws tokens from a vLLM server's completions route, which neither renders nor parses.

A reply may be free in one part and held to a grammar in another, and vLLM takes one grammar for a
request. So each request is under one `Rule`. Our own matcher follows the tokens that come back,
those after a change of rule are thrown away, and the next request goes on from there. Every token
is therefore drawn under the mask that the learner will give it.
"""

import math
from dataclasses import replace
from typing import Any

from rftkit.backends.serving.connection import Connection
from rftkit.backends.serving.sampler import Drawn, Job, Matcher, Rule, SamplingFailed
from rftkit.errors import UsageError
from rftkit.records import Json

# Sent outright, because vLLM fills what is missing from the model's own generation config.
_NEUTRAL = {
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_MOST_STOP_TEXTS = 4
_LOWEST_BIAS = -100
_RIVALS = 5
_IMPOSSIBLE = -9999  # vLLM's spelling of minus infinity


class CompletionsSampler:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def draw(self, job: Job) -> Drawn:
        drawn = Drawn()
        while not await self._extend(job, drawn):
            pass
        return drawn

    async def require_our_distribution(self, model: str, prompt: list[int], only: Matcher) -> None:
        """Refuse a server whose logprobs are not of the distribution that the learner will score.

        No route says, so this sees which tokens it gives a chance under top-p and under `only`.
        """
        job = Job(model, prompt, 1.0, 1.0, 1, lambda tokens: False, (), top_logprobs=_RIVALS)
        server, mask = f"The server at {self._connection.url}", only.compute_bitmask() or b""
        try:
            chances = await self._chances(replace(job, top_p=1e-6))
        except SamplingFailed as error:
            raise UsageError(f"{server} failed on a first request: {error}") from None
        if len(chances) == _RIVALS or abs(sum(chances.values()) - 1) > 0.01:
            raise UsageError(
                f"{server} does not report logprobs from after temperature and top-p. Start vLLM "
                "with --logprobs-mode processed_logprobs."
            )
        try:
            chances = await self._chances(replace(job, matcher=only))
            if all(mask[token // 8] >> token % 8 & 1 for token in chances):
                return
            reason = "It allows tokens that they forbid."
        except SamplingFailed as error:
            reason = str(error)
        raise UsageError(
            f"{server} does not apply rftkit's grammars. {reason.rstrip('.')}. Start vLLM with "
            "--structured-outputs-config.backend guidance, and without --reasoning-parser."
        )

    async def _chances(self, job: Job) -> dict[int, float]:
        """The probabilities of the likeliest first tokens, without those that have none."""
        [rivals] = (await self.draw(job)).likeliest
        return {token: math.exp(score) for token, score in rivals.items() if score > _IMPOSSIBLE}

    async def _extend(self, job: Job, drawn: Drawn) -> bool:
        """Add the tokens that one rule covers. Returns whether the reply is over."""
        matcher = job.matcher
        rule = matcher.rule if matcher else Rule()
        reply = await self._connection.call("completions", _request(job, drawn.tokens, rule))
        scored, reason = _read(reply)
        for token, logprob, rivals in scored:
            if matcher and not matcher.consume_token(token):
                raise SamplingFailed(500, "vLLM drew a token that the reply's grammar forbids.")
            drawn.tokens.append(token)
            drawn.logprobs.append(logprob)
            if job.top_logprobs:
                drawn.likeliest.append(_likeliest(rivals, job.top_logprobs))
            if job.stops(drawn.tokens) or len(drawn.tokens) >= job.max_tokens:
                return True
            if matcher and matcher.rule != rule:
                return False
        if reason == "length":  # The server's window is shorter than ours.
            return True
        # A grammar cannot be taken up in its middle.
        if reason != "stop" or rule.grammar:
            raise SamplingFailed(502, f"vLLM broke off its reply ({reason}).")
        return False


def _request(job: Job, so_far: list[int], rule: Rule) -> Json:
    request = {
        "model": job.model,
        "prompt": job.prompt + so_far,
        "max_tokens": job.max_tokens - len(so_far),
        "temperature": job.temperature,
        "top_p": job.top_p,
        **_NEUTRAL,
        "stop_token_ids": sorted(job.end_tokens),
        "skip_special_tokens": False,
        "logprobs": job.top_logprobs,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    if rule.grammar:
        request["structured_outputs"] = {"grammar": rule.grammar}
    else:
        request["stop"] = list(job.pauses)[:_MOST_STOP_TEXTS]
    if not rule.may_end:
        request["logit_bias"] = dict.fromkeys(map(str, job.end_tokens), _LOWEST_BIAS)
    return request


def _read(reply: Any) -> tuple[list[tuple[int, float, Json]], str]:
    """Each token with its logprob and its rivals', and why there are no more."""
    try:
        choice = reply["choices"][0]
        reason, logprobs = choice["finish_reason"], choice["logprobs"]
        columns = choice["token_ids"], logprobs["token_logprobs"], logprobs["top_logprobs"]
        scored = list(zip(*columns, strict=True))
    except (LookupError, TypeError, ValueError):
        raise SamplingFailed(
            502,
            "The server returns no token ids or no logprobs, so nothing that it samples could be "
            "trained on. Use a vLLM that honours `return_token_ids`.",
        ) from None
    if not scored:
        raise SamplingFailed(502, f"vLLM broke off its reply ({reason}).")
    return scored, reason


def _likeliest(rivals: Json, count: int) -> dict[int, float]:
    """vLLM lists the drawn token too, however unlikely it was."""
    ranked = sorted(rivals.items(), key=lambda rival: -rival[1])
    return {int(name.removeprefix("token_id:")): logprob for name, logprob in ranked[:count]}
