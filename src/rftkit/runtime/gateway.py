"""One model call: ask the policy, store the turn, and only then hand it to the agent."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import msgspec

from rftkit.errors import RunError
from rftkit.runtime import tools
from rftkit.runtime.live import Call, LiveRollout
from rftkit.runtime.metrics import Metrics
from rftkit.runtime.refusals import Refusal
from rftkit.runtime.shapes import Question
from rftkit.runtime.upstream import Measured, Overflow, Sample, Upstream, UpstreamFailure
from rftkit.store import Cause, Failure, Json
from rftkit.store.rollouts import Recorder
from rftkit.store.turns import NewTurn

# Sent outright, because vLLM fills what is missing from the model's own generation config.
_NEUTRAL = {
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}


class Gateway:
    def __init__(self, recorder: Recorder, metrics: Metrics) -> None:
        self._recorder = recorder
        self._metrics = metrics
        self._server: tuple[Upstream, tools.ToolSupport] | None = None
        self.yardstick: Measured | None = None

    def set_upstream(self, upstream: Upstream, mode: tools.ToolMode) -> None:
        self.close()
        self._server = upstream, tools.ToolSupport(upstream, mode)

    def close(self) -> None:
        if self._server:
            self._server[0].close()

    async def call(
        self,
        live: LiveRollout,
        question: Question,
        digest: bytes,
        retry: int,
        deliver: Callable[[Json], Awaitable[None]],
    ) -> None:
        """Answer `question` through `deliver`. Only a reply that was delivered is a turn."""
        call, earlier = live.begin_call(digest, retry)
        started, turns_before, turn = time.time(), live.turns, None
        try:
            if earlier:
                await self._supersede(live, earlier)
            sample, message = await self._sample_unless_abandoned(live, call, question)
            turn = _turn(live, call, sample, message, started)
            await self._recorder.add_turn(live.id, call.number, turn, digest)
            if call.abandoned:
                raise _abandoned(live)
            response = turn.response
            await deliver(with_logprobs(response, sample) if question.logprobs else response)
            call.received = True
        except (UpstreamFailure, RunError) as error:
            live.trouble = _trouble(error, live)
            raise
        except (asyncio.CancelledError, ConnectionError):
            # An agent that races two calls and drops the slower one is in no trouble.
            if live.turns == turns_before and not call.abandoned:
                live.trouble = _hung_up(time.time() - started)
            raise
        finally:
            live.end_call(call)
            if turn and not call.received:
                self._disown(live, call)
        live.turns += 1
        live.trouble = _out_of_tokens(turn) if sample.finish_reason == "length" else None
        self._metrics.count_turn(sample.prompt_tokens, len(turn.token_ids), turn.ended_at - started)

    async def _supersede(self, live: LiveRollout, earlier: Call) -> None:
        earlier.abandon()
        live.turns -= earlier.received
        await self._recorder.mark_unreceived(live.id, earlier.number)

    def _disown(self, live: LiveRollout, call: Call) -> None:
        with contextlib.suppress(RunError):  # The store has closed, and the rollout with it.
            # The write is queued, and a cancelled handler cannot wait for it.
            self._recorder.mark_unreceived(live.id, call.number).cancel()

    async def _sample_unless_abandoned(
        self, live: LiveRollout, call: Call, question: Question
    ) -> tuple[Sample, Json]:
        try:
            async with asyncio.timeout(None) as call.interrupt:
                if not call.abandoned:
                    sampled = await self._sample(live, call, question)
        except (TimeoutError, UpstreamFailure):
            if not call.abandoned:
                raise
        finally:
            call.interrupt = None
        if call.abandoned:
            raise _abandoned(live)
        return sampled

    async def _sample(
        self, live: LiveRollout, call: Call, question: Question
    ) -> tuple[Sample, Json]:
        if self._server is None:
            raise UpstreamFailure("The model server has not started yet.", 503, retry=True)
        upstream, tool_support = self._server
        sampling = live.sampling
        request = {
            "model": live.policy.model or await upstream.first_model() or question.model,
            "messages": tools.without_broken_calls(question.messages),
            **question.options,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens": min(sampling.max_tokens, question.max_tokens or sampling.max_tokens),
            **_NEUTRAL,
        }
        if self.yardstick:
            sample = await self.yardstick.sample(request)
            return sample, tools.assistant_message(sample, parse_calls=False)
        in_prompt = await tool_support.needs_prompt(request)
        parse_calls = in_prompt and "tools" in request and request.get("tool_choice") != "none"
        if in_prompt:
            request = tools.with_tools_in_prompt(request)
        key = live.sample_key and f"{live.sample_key}/{call.number}"
        sample = await upstream.sample(request, key)
        return sample, tools.assistant_message(sample, parse_calls)


def completion(id_: str, sample: Sample, message: Json, started: float) -> Json:
    """The reply as a chat completion, without token data."""
    called = "tool_calls" in message and sample.finish_reason != "length"
    finish_reason = "tool_calls" if called else sample.finish_reason
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    if isinstance(sample.stop_reason, str):
        choice["stop_reason"] = sample.stop_reason
    read, written = sample.prompt_tokens, sample.completion_tokens
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {
        "id": id_,
        "object": "chat.completion",
        "created": int(started),
        "model": sample.request["model"],
        "choices": [choice],
        "usage": usage,
    }


def _turn(live: LiveRollout, call: Call, sample: Sample, message: Json, started: float) -> NewTurn:
    return NewTurn(
        request=sample.request,
        response=completion(live.response_id(call.number), sample, message, started),
        prompt_token_ids=sample.prompt_token_ids,
        token_ids=sample.token_ids,
        logprobs=sample.logprobs,
        policy_step=live.policy.step,
        started_at=started,
        ended_at=time.time(),
    )


def with_logprobs(response: Json, sample: Sample) -> Json:
    logprobs = msgspec.json.decode(sample.body)["choices"][0]["logprobs"]
    return {**response, "choices": [{**response["choices"][0], "logprobs": logprobs}]}


def _abandoned(live: LiveRollout) -> Refusal:
    if live.sampling_over:
        return live.not_sampling()
    return Refusal("This call was dropped, because its client has sent it again.", 409)


def _trouble(error: Exception, live: LiveRollout) -> Failure:
    if isinstance(error, Overflow):
        return Failure(Cause.CONTEXT_OVERFLOW if live.turns else Cause.PROMPT_TOO_LONG, str(error))
    return Failure(Cause.UPSTREAM_ERROR, str(error))


def _hung_up(seconds: float) -> Failure:
    return Failure(
        Cause.UPSTREAM_ERROR,
        f"The agent hung up after waiting {seconds:.1f} s for the model. Raise its client's "
        "time-out, or run fewer rollouts at once.",
    )


def _out_of_tokens(turn: NewTurn) -> Failure:
    count = turn.response["usage"]["completion_tokens"]
    return Failure(Cause.OUT_OF_TOKENS, f"The model's reply was cut off after {count} tokens.")
