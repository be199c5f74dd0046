"""One model call: ask the policy, store the turn, and only then hand it to the agent."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import msgspec

from rftkit.chat.formats import ChatFormat
from rftkit.errors import RunError
from rftkit.records import Cause, Failure, Json
from rftkit.runtime import errors
from rftkit.runtime.apis import Api, chat
from rftkit.runtime.apis.chat_request import ChatRequest, Effort
from rftkit.runtime.bodies import parse_object
from rftkit.runtime.errors import ApiError, UpstreamFailure
from rftkit.runtime.metrics import Metrics
from rftkit.runtime.model import tools
from rftkit.runtime.model.completions import assistant_message, completion, with_asked_logprobs
from rftkit.runtime.model.model_server import ModelServer
from rftkit.runtime.model.outside_model import OutsideModel
from rftkit.runtime.model.samples import Sample
from rftkit.runtime.model.token_count import count_tokens
from rftkit.runtime.model.upstream import Upstream
from rftkit.runtime.options import RequestOptions, Warn
from rftkit.runtime.rollouts.conversations import continue_from_turn
from rftkit.runtime.rollouts.live_rollout import GatewayCall, LiveRollout
from rftkit.runtime.rollouts.production_calls import ProductionReport, record_calls
from rftkit.store.rollouts import Recorder
from rftkit.store.turns import NewTurn

# Sent outright, because vLLM fills what is missing from the model's own generation config.
NEUTRAL_SAMPLING = {
    "top_k": -1,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
# The run sets these for the policy. An outside model gets the agent's own.
_AGENTS_SETTINGS = (
    *("temperature", "top_p", "seed", *NEUTRAL_SAMPLING),
    *("max_tokens", "max_completion_tokens", "verbosity"),
)
# For a reply that is not wanted. Some providers refuse a smaller budget.
_BRIEF = {"max_tokens": 16}
# What routing asks of every server.
_GREEDY = {"temperature": 0.0, "top_p": 1.0}


class Gateway:
    """Answers model calls from the policy, or from a rollout's outside model in its place."""

    def __init__(
        self, recorder: Recorder, metrics: Metrics, options: RequestOptions, warn: Warn
    ) -> None:
        self._recorder, self._metrics = recorder, metrics
        self._options, self._warn = options, warn
        self.server: ModelServer | None = None
        self._upstreams = contextlib.AsyncExitStack()

    def set_upstream(
        self,
        upstream: Upstream,
        mode: tools.ToolMode,
        is_ours: bool,
        chat_format: ChatFormat | None,
    ) -> None:
        self._upstreams.push_async_callback(upstream.close)
        self.server = ModelServer(upstream, mode, is_ours, self._options, self._warn, chat_format)

    async def close(self) -> None:
        await self._upstreams.aclose()

    def parse(self, live: LiveRollout, api: Api, body: bytes, asked_for: str = "") -> ChatRequest:
        """Read a call. The model is not to blame for what its agent does if it is refused.

        `asked_for` is the model that the agent named, before an adapter replaced the name.
        """
        try:
            fields = parse_object(body)
            # Where the policy has no name, the body's may be the one to sample from.
            if asked_for and live.policy.model:
                fields["model"] = asked_for
            # What the run ignores, it ignores for the policy's sake.
            options = RequestOptions() if live.outside else self._options
            request = options.parse(api, fields, self._warn)
            if live.outside:
                request.settings = _agents_settings(fields, request)
            continue_from_turn(request, live, self._recorder)
        except ApiError as error:
            live.last_call_failure = Failure(Cause.BAD_REQUEST, error.message)
            raise
        return request

    async def call(
        self,
        live: LiveRollout,
        request: ChatRequest,
        digest: bytes,
        retry: int,
        deliver: Callable[[Json], Awaitable[None]],
    ) -> None:
        """Answer `request` through `deliver`. Only a reply that was delivered is a turn."""
        call, earlier = live.begin_call(digest, retry)
        started, turns_before, turn = time.time(), live.turns, None
        try:
            if earlier:  # This call is a retry of it, so its reply never arrived.
                earlier.abandon()
                live.turns -= earlier.received
                await self._recorder.mark_unreceived(live.id, earlier.number)
            sample, message = await self._sample_unless_abandoned(live, call, request)
            turn = _turn(live, call, sample, message, started)
            turn.conversation = request.conversation
            await self._recorder.add_turn(live.id, call.number, turn, digest)
            if call.abandoned:
                raise _abandoned(live)
            await deliver(with_asked_logprobs(turn.response, sample, request))
            call.received = True
        except (UpstreamFailure, RunError) as error:
            live.last_call_failure = _failure_of(error, live)
            raise
        except (asyncio.CancelledError, ConnectionError):
            # An agent that races two calls and drops the slower one has not failed.
            if live.turns == turns_before and not call.abandoned:
                live.last_call_failure = _hung_up(time.time() - started)
            raise
        finally:
            live.end_call(call)
            if turn and not call.received:
                with contextlib.suppress(RunError):  # The store has closed, and the rollout too.
                    # The write is queued, and a cancelled handler cannot wait for it.
                    self._recorder.mark_unreceived(live.id, call.number).cancel()
        live.turns += 1
        live.last_call_failure = _out_of_tokens(turn) if sample.finish_reason == "length" else None
        self._metrics.count_turn(sample.prompt_tokens, len(turn.token_ids), turn.ended_at - started)

    async def record_production_calls(self, live: LiveRollout, said: ProductionReport) -> None:
        if problem := await record_calls(live, said, self._recorder):
            self._warn(f"The calls of a `production` rollout were not recorded, as {problem}.")

    async def answer_routed(self, live: LiveRollout, body: bytes) -> bytes:
        """Plays the small model's server for a cascade. The agent reports which replies it kept."""
        if live.outside is None or live.outside.route_confidence is None:
            raise ApiError(f"Rollout {live.id} is not one that a cascade answers.", 409)
        fields = parse_object(body)
        if live.outside.complete_routed:
            return await live.outside.complete_routed(fields)
        started = time.time()
        request = self._options.parse(chat, fields, self._warn)
        server, settings = await self._server_and_settings(live, request)
        sample, message = await server.answer(request, settings | _GREEDY)
        response = completion("routed", sample, message, started)
        return msgspec.json.encode(with_asked_logprobs(response, sample, request))

    async def count_tokens(self, live: LiveRollout, request: ChatRequest) -> int:
        """The length of a call's prompt. Counting is no turn, so nothing is recorded."""
        try:
            if live.outside:
                # A budget for thinking would not fit so brief a reply.
                brief = replace(request, effort=Effort(), settings=_BRIEF)
                sample, _ = await _sample_outside(live.outside, live, brief)
                return sample.prompt_tokens
            server, settings = await self._server_and_settings(live, request)
            return await count_tokens(server, request, settings)
        except UpstreamFailure as error:
            live.last_call_failure = _failure_of(error, live)
            raise

    async def _sample_unless_abandoned(
        self, live: LiveRollout, call: GatewayCall, request: ChatRequest
    ) -> tuple[Sample, Json]:
        try:
            async with asyncio.timeout(None) as call.interrupt:
                if not call.abandoned:
                    sampled = await self._sample(live, call, request)
        except (TimeoutError, UpstreamFailure):
            if not call.abandoned:
                raise
        finally:
            call.interrupt = None
        if call.abandoned:
            raise _abandoned(live)
        return sampled

    async def _sample(
        self, live: LiveRollout, call: GatewayCall, request: ChatRequest
    ) -> tuple[Sample, Json]:
        if live.outside:
            return await _sample_outside(live.outside, live, request)
        server, settings = await self._server_and_settings(live, request)
        key = live.sample_key and f"{live.sample_key}/{call.number}"
        return await server.answer(request, settings, key)

    async def _server_and_settings(
        self, live: LiveRollout, request: ChatRequest
    ) -> tuple[ModelServer, Json]:
        if self.server is None:
            raise UpstreamFailure("The model server has not started yet.", 503, retry=True)
        sampling, upstream = live.sampling, self.server.upstream
        return self.server, {
            "model": live.policy.model or await upstream.first_model() or request.model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens": min(sampling.max_tokens, request.max_tokens or sampling.max_tokens),
            **NEUTRAL_SAMPLING,
        }


def _agents_settings(fields: Json, request: ChatRequest) -> Json:
    settings = {name: fields[name] for name in _AGENTS_SETTINGS if fields.get(name) is not None}
    if fields.get("max_output_tokens"):
        settings["max_tokens"] = request.max_tokens
    if isinstance(text := fields.get("text"), dict) and text.get("verbosity"):
        settings["verbosity"] = text["verbosity"]
    # Anthropic's level of effort, which may stand beside `thinking` or without it.
    if request.effort.level and "reasoning_effort" not in request.effort.fields:
        settings["reasoning_effort"] = request.effort.level
    return settings


async def _sample_outside(
    model: OutsideModel, live: LiveRollout, request: ChatRequest
) -> tuple[Sample, Json]:
    """It is asked as the agent asked, since the run's settings and options are the policy's."""
    body = {
        "model": live.policy.model,
        "messages": tools.without_broken_calls(request.messages),
        **request.settings,
        **request.options,
        **request.effort.fields,
    }
    if request.chat_template_kwargs:
        body["extra_body"] = {"chat_template_kwargs": request.chat_template_kwargs}
    sample = await model.sample(body, live.note_pause)
    return sample, assistant_message(sample, parse_calls=False)


def _turn(
    live: LiveRollout, call: GatewayCall, sample: Sample, message: Json, started: float
) -> NewTurn:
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


def _abandoned(live: LiveRollout) -> ApiError:
    if live.sampling_over:
        return live.closed_error()
    return ApiError("This call was dropped, because its client has sent it again.", 409)


def _failure_of(error: Exception, live: LiveRollout) -> Failure:
    if isinstance(error, errors.ContextOverflow):
        return Failure(Cause.CONTEXT_OVERFLOW if live.turns else Cause.PROMPT_TOO_LONG, str(error))
    rejected = isinstance(error, errors.UpstreamRejected)
    return Failure(Cause.BAD_REQUEST if rejected else Cause.UPSTREAM_ERROR, str(error))


def _hung_up(seconds: float) -> Failure:
    return Failure(
        Cause.UPSTREAM_ERROR,
        f"The agent hung up after waiting {seconds:.1f} s for the model. Raise its client's "
        "time-out, or run fewer rollouts at once.",
    )


def _out_of_tokens(turn: NewTurn) -> Failure:
    count = turn.response["usage"]["completion_tokens"]
    return Failure(Cause.OUT_OF_TOKENS, f"The model's reply was cut off after {count} tokens.")
