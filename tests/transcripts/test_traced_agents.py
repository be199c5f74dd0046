"""Real agents, traced by real instrumentation, give the transcripts that capture gives."""

import asyncio
import json

import agents
import langsmith
import litellm
import openai
import pytest
import strands
from google.protobuf.json_format import MessageToDict
from langchain.agents import create_agent
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_openai import ChatOpenAI
from litellm.integrations.custom_logger import CustomLogger
from openinference.instrumentation.langchain import LangChainInstrumentor
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from strands.models.openai import OpenAIModel
from strands.telemetry import tracer as strands_tracing

from rftkit import rft_handler
from rftkit.errors import UsageError
from rftkit.transcripts import read_transcripts
from rftkit_adapters import langchain as langchain_adapter
from rftkit_adapters import litellm as litellm_adapter
from rftkit_adapters import strands as strands_adapter
from rftkit_adapters.openai import wrap_client
from tests.support.capturing import captured, saved
from tests.support.conversations import ASKED, SYSTEM, TOOLS, meaning, read, write
from tests.support.fake_job_runtime import wait_until
from tests.support.sdk_fixtures import production, untrusting

__all__ = ["captured", "production", "untrusting"]

PROMPTS = ("Malmö", "Atlantis")


def weather(city: str) -> str:
    """Gives the weather."""
    return json.dumps({"sky": "wet"}) if city != "Atlantis" else "Error: no such city"


def answer(call):
    """Looks up the city that it is given and Lund, and then answers."""
    messages = call.body.get("messages") or call.body["input"]
    if messages[-1].get("role") != "user":
        return {"content": "It is wet."}
    city = next(city for city in PROMPTS if city in str(messages[-1]["content"]))
    functions = [
        {"name": "weather", "arguments": json.dumps({"city": each})} for each in (city, "Lund")
    ]
    calls = [
        {"index": n, "id": f"call_{n}", "type": "function", "function": function}
        for n, function in enumerate(functions)
    ]
    return {"content": "I will look.", "tool_calls": calls}


@pytest.fixture
def url(production):
    production.answer = answer
    production.served_by = "prod"
    return f"{production.url}/v1"


class Tracing:
    def __init__(self, **limits):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(span_limits=SpanLimits(**limits))
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def as_otlp(self, path):
        """A batch for each span, so that the spans of a trace are on many lines."""
        spans = self.exporter.get_finished_spans()
        return write(path, *(MessageToDict(encode_spans([span])) for span in reversed(spans)))

    def as_console(self, path):
        path.write_text("\n".join(span.to_json() for span in self.exporter.get_finished_spans()))
        return path


def assert_same(logged, captured):
    ours = sorted(saved(captured), key=lambda each: each.messages[1]["content"])
    theirs, warnings = read(logged)
    theirs.sort(key=lambda each: each.messages[1]["content"])
    assert warnings == []
    assert [each.replies for each in ours] == [[5], [2, 5]]
    assert list(map(meaning, theirs)) == list(map(meaning, ours))
    assert [(t.model, t.usage["prompt_tokens"]) for t in theirs] == [
        (t.model, t.usage["prompt_tokens"]) for t in ours
    ]


def run_langgraph(url, callbacks=(), **settings):
    model = langchain_adapter.wrap_model(
        ChatOpenAI(model="prod", base_url=url, api_key="k", **settings)
    )
    agent = create_agent(model, [weather], system_prompt="Be brief.")

    @rft_handler
    def handler(payload):
        agent.invoke({"messages": [("user", payload["prompt"])]}, {"callbacks": list(callbacks)})

    for prompt in PROMPTS:
        handler({"prompt": prompt})


def traced_langgraph(url, tracing, **settings):
    instrumentor = LangChainInstrumentor()
    instrumentor.instrument(tracer_provider=tracing.provider)
    try:
        run_langgraph(url, **settings)
    finally:
        instrumentor.uninstrument()


@pytest.mark.parametrize("settings", [{}, {"streaming": True, "stream_usage": True}])
def test_langgraph_by_openinference(url, captured, tmp_path, settings):
    tracing = Tracing()
    traced_langgraph(url, tracing, **settings)
    assert_same(tracing.as_otlp(tmp_path / "spans.jsonl"), captured)
    assert_same(tracing.as_console(tmp_path / "spans.json"), captured)


def test_a_span_that_lost_attributes_is_not_learned(url, tmp_path):
    tracing = Tracing(max_attributes=8)
    traced_langgraph(url, tracing)
    with pytest.raises(UsageError, match="no usable transcript"):
        list(read_transcripts(str(tracing.as_otlp(tmp_path / "spans.jsonl")), lambda _: None))


def test_the_agents_sdk_by_openinference(url, captured, tmp_path):
    @rft_handler
    async def handler(payload):
        async with wrap_client(openai.AsyncOpenAI(base_url=url, api_key="k")) as client:
            model = agents.OpenAIResponsesModel("prod", client)
            tools = [agents.function_tool(weather)]
            agent = agents.Agent("a", instructions="Be brief.", tools=tools, model=model)
            await agents.Runner.run(agent, payload["prompt"])

    tracing = Tracing()
    instrumentor = OpenAIAgentsInstrumentor()
    # This replaces the SDK's own exporter, which would send the traces to OpenAI.
    instrumentor.instrument(tracer_provider=tracing.provider, exclusive_processor=True)
    agents.set_tracing_disabled(False)
    try:
        for prompt in PROMPTS:
            asyncio.run(handler({"prompt": prompt}))
    finally:
        agents.set_tracing_disabled(True)
        instrumentor.uninstrument()
    assert_same(tracing.as_otlp(tmp_path / "spans.jsonl"), captured)


@pytest.mark.parametrize("conventions", ["", ",gen_ai_latest_experimental"])
def test_strands_by_the_genai_conventions(url, captured, tmp_path, monkeypatch, conventions):
    monkeypatch.setenv("OTEL_SEMCONV_STABILITY_OPT_IN", f"gen_ai_tool_definitions{conventions}")
    tracing = Tracing()
    tracer = strands_tracing.Tracer()
    tracer.tracer = tracing.provider.get_tracer("strands")
    monkeypatch.setattr(strands_tracing, "_tracer_instance", tracer)

    @rft_handler
    def handler(payload):
        model = OpenAIModel(client_args={"base_url": url, "api_key": "k"}, model_id="prod")
        strands.Agent(
            strands_adapter.wrap_model(model),
            tools=[strands.tool(weather)],
            system_prompt="Be brief.",
            callback_handler=None,
        )(payload["prompt"])

    for prompt in PROMPTS:
        handler({"prompt": prompt})
    assert_same(tracing.as_otlp(tmp_path / "spans.jsonl"), captured)


def test_langgraph_by_langsmith(url, captured, tmp_path):
    def as_listed(run):
        fields = {name: getattr(run, name, None) for name in langsmith.schemas.Run.model_fields}
        fields["child_runs"] = list(map(as_listed, run.child_runs))
        return json.loads(langsmith.client._dumps_json(fields))

    collector = RunCollectorCallbackHandler(_schema_format="original+chat")
    run_langgraph(url, [collector])
    runs = list(map(as_listed, collector.traced_runs))
    assert_same(write(tmp_path / "runs.jsonl", *runs), captured)

    runs[0]["feedback_stats"] = {"user_score": {"n": 2, "avg": 0.5}}
    feedback = {"run_id": runs[1]["id"], "key": "user_score", "score": False}
    found, _ = read(tmp_path / "runs.jsonl", feedback, *runs)
    assert [(each.id, each.reward) for each in found] == [(runs[0]["id"], 0.5), (runs[1]["id"], 0)]


def test_litellms_standard_log(url, captured, tmp_path, monkeypatch):
    payloads = []

    class Logger(CustomLogger):
        def log_success_event(self, kwargs, *args, **more):
            payloads.append(kwargs["standard_logging_object"])

    for name in ("callbacks", "success_callback", "_async_success_callback", "input_callback"):
        monkeypatch.setattr(litellm, name, [Logger()] if name == "callbacks" else [])
    complete = litellm_adapter.wrap_completion(litellm.completion)

    @rft_handler
    def handler(payload):
        messages = [SYSTEM, {**ASKED, "content": payload["prompt"]}]
        fields = {"model": "openai/prod", "tools": TOOLS, "api_base": url, "api_key": "k"}
        reply = complete(messages=list(messages), **fields).choices[0].message
        messages.append(reply.model_dump())
        for call in reply.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        complete(messages=messages, **fields)

    for prompt in PROMPTS:
        handler({"prompt": prompt})
    wait_until(lambda: len(payloads) == 4)
    assert_same(write(tmp_path / "log.jsonl", *payloads), captured)
