"""Each ended rollout as an OpenTelemetry trace, by the GenAI conventions."""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from rftkit.errors import RunError
from rftkit.records import Json, RolloutRecord, Status, Turn
from rftkit.store import Store

_log = logging.getLogger(__name__)
_QUEUED_SPANS = 16384  # A step's rollouts end together, and spans beyond this are dropped.


class Traces:
    """Exports traces, built from the store and off the event loop so that calls pay nothing."""

    def __init__(self, store: Store) -> None:
        self._store = store
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "rftkit"}))
        # Not the global provider, which belongs to an agent that shares this process.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        # With None, the SDK reads the variable itself.
        queue_size = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else _QUEUED_SPANS
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), queue_size))
        self._tracer = self._provider.get_tracer("rftkit")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rftkit-traces")

    def add(self, rollout: RolloutRecord) -> None:
        self._thread.submit(self._trace, rollout)

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        await asyncio.to_thread(self._provider.shutdown)

    def _trace(self, rollout: RolloutRecord) -> None:
        try:
            turns = self._store.trajectory(rollout.id).turns
        except RunError as error:
            _log.warning("Rollout %s was not traced: %s", rollout.id, error)
            return
        root = self._tracer.start_span(
            "invoke_agent rollout",
            Context(),
            attributes=_rollout_attributes(rollout),
            start_time=_nanoseconds(rollout.started_at),
        )
        inside = trace.set_span_in_context(root, Context())
        ended = _nanoseconds(rollout.ended_at or rollout.started_at)
        for turn in turns:
            self._tracer.start_span(
                f"chat {turn.request['model']}",
                inside,
                trace.SpanKind.CLIENT,
                _turn_attributes(rollout, turn),
                start_time=_nanoseconds(turn.started_at),
            ).end(_nanoseconds(turn.ended_at))
        if rollout.status is Status.REWARD_RECEIVED and rollout.rewards:
            reward = _reward_attributes(rollout.rewards)
            span = self._tracer.start_span("reward", inside, attributes=reward, start_time=ended)
            span.end(ended)
        if rollout.failure:
            root.set_attribute("error.type", rollout.failure.cause.value)
            root.set_status(trace.StatusCode.ERROR, rollout.failure.error)
        root.end(ended)


def _rollout_attributes(rollout: RolloutRecord) -> Json:
    attributes: Json = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.provider.name": "rftkit",
        "gen_ai.agent.name": "rollout",
        "gen_ai.conversation.id": rollout.id,
        "rftkit.status": rollout.status.value,
        "rftkit.policy_step": rollout.policy_step,
    }
    if rollout.slot:
        for name in ("task_id", "split", "step", "group", "index"):
            attributes[f"rftkit.{name}"] = getattr(rollout.slot, name)
    return attributes


def _turn_attributes(rollout: RolloutRecord, turn: Turn) -> Json:
    sent = ("model", "temperature", "top_p", "max_tokens")
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "rftkit",
        "gen_ai.conversation.id": rollout.id,
        **{f"gen_ai.request.{name}": turn.request[name] for name in sent},
        "gen_ai.response.id": turn.response["id"],
        "gen_ai.response.model": turn.response["model"],
        "gen_ai.response.finish_reasons": [turn.finish_reason],
        "gen_ai.usage.input_tokens": len(turn.prompt_token_ids),
        "gen_ai.usage.output_tokens": len(turn.token_ids),
        "rftkit.policy_step": turn.policy_step,
    }


def _reward_attributes(rewards: list[float]) -> Json:
    return {
        "gen_ai.evaluation.name": "reward",
        "gen_ai.evaluation.score.value": float(sum(rewards)),
        "rftkit.rewards": [float(reward) for reward in rewards],
    }


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
