"""What reaches the policy through each adapter, and that nothing else generates text."""

import asyncio
import re
from pathlib import Path

import openai
import pytest

from rftkit import rft_handler, untrained
from rftkit.errors import UsageError
from rftkit.records import Cause
from rftkit.runtime.http import delivery
from rftkit_adapters import _fields, _routes
from rftkit_adapters.openai import wrap_client
from tests.adapters.callers import HEADERS, KEY, user
from tests.adapters.test_with_runtime import run
from tests.support.fake_vllm import Error, Reply, call
from tests.support.runtime import ADD

pytestmark = pytest.mark.filterwarnings("ignore:.*(Pydantic|Accessing the .model_)")

QUIET = {"chat_template_kwargs": {"enable_thinking": False}}
FIELDS = {"parallel_tool_calls": False, "reasoning_effort": "low"}


def with_strands(extra_body, fields):
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    from rftkit_adapters.strands import wrap_model

    params = {"extra_body": extra_body, "extra_headers": HEADERS, **fields}
    model = wrap_model(OpenAIModel({"api_key": KEY}, model_id="prod", params=params))
    Agent(model=model, tools=[tool(name="add")(lambda: "1")], callback_handler=None)("Hi")


def with_langchain(extra_body, fields):
    from langchain_openai import ChatOpenAI

    from rftkit_adapters.langchain import wrap_model

    named = {name: fields[name] for name in fields if name in ChatOpenAI.model_fields}
    others = {name: fields[name] for name in fields if name not in named}
    model = ChatOpenAI(
        model="prod", api_key=KEY, extra_body=extra_body, model_kwargs=others, **named
    )
    wrap_model(model).bind_tools([ADD]).invoke("Hi")


def with_litellm(extra_body, fields):
    import litellm

    from rftkit_adapters.litellm import wrap_completion

    options = {"api_key": KEY, "aws_secret_access_key": KEY, "extra_body": extra_body, **fields}
    wrap_completion(litellm.completion)("anthropic/prod", user("Hi"), tools=[ADD], **options)


def with_a_litellm_router(extra_body, fields):
    import litellm

    from rftkit_adapters.litellm import wrap_completion

    params = {"model": "openai/prod", "api_key": KEY, "extra_body": extra_body}
    router = litellm.Router([{"model_name": "prod", "litellm_params": params}])
    wrap_completion(router.completion)("prod", user("Hi"), tools=[ADD], **fields)


def with_openai(extra_body, fields):
    create = wrap_client(openai.OpenAI(api_key=KEY)).chat.completions.create
    create(model="prod", messages=user("Hi"), tools=[ADD], extra_body=extra_body, **fields)


FRAMEWORKS = [with_strands, with_langchain, with_litellm, with_a_litellm_router]


@pytest.mark.parametrize("ask", [*FRAMEWORKS, with_openai])
async def test_fields_reach_the_model_server(ask, harness, caplog):
    _, trajectory = await run(harness, lambda payload: ask(QUIET, FIELDS))

    request = trajectory.turns[0].request
    assert request["chat_template_kwargs"] == {"enable_thinking": False, "reasoning_effort": "low"}
    assert request["parallel_tool_calls"] is False
    assert not [record.message for record in caplog.records if record.name == "rftkit"]


@pytest.mark.parametrize("ask", [*FRAMEWORKS, with_openai])
async def test_a_field_that_cannot_be_applied_is_refused_by_name(ask, harness):
    with pytest.raises(Exception, match="`logit_bias` is not supported"):
        await run(harness, lambda payload: ask({}, {"logit_bias": {"5": 100}}))


@pytest.mark.parametrize("ask", FRAMEWORKS)
def test_a_strangers_setting_is_not_sent_and_gets_one_warning(ask, service, caplog, monkeypatch):
    monkeypatch.setattr(_fields, "_warned", set())
    for name in ("r1", "r2"):
        rft_handler(
            lambda payload: ask(
                {"aws_secret_access_key": KEY, "data_sources": [{"key": KEY}]},
                {"mood": "production-mood"},
            )
        )(service.payload(name))

    assert "production" not in str(service.model_calls)
    assert sum("`mood`" in message for message in caplog.messages) == 1


def test_a_call_wins_over_its_routers_settings(service):
    import litellm

    from rftkit_adapters.litellm import wrap_completion

    params = {"model": "openai/prod", "api_key": KEY, "extra_body": QUIET}
    deployments = [{"model_name": "prod", "litellm_params": params}]
    complete = wrap_completion(
        litellm.Router(deployments, default_litellm_params={"stop": ["X"]}).completion
    )
    own = {"chat_template_kwargs": {"enable_thinking": True}}
    rft_handler(lambda payload: complete("prod", user("Hi"), extra_body=own))(service.payload())
    assert service.model_calls[0].body.items() >= {**own, "stop": ["X"]}.items()


def test_other_providers_settings_are_put_in_chats_words(service):
    from strands import Agent, tool
    from strands.models import BedrockModel
    from strands.models.anthropic import AnthropicModel

    from rftkit_adapters.strands import wrap_model

    thinking = {"thinking": {"type": "disabled"}}
    choice = {"type": "any", "disable_parallel_tool_use": True}
    params = {**thinking, "tool_choice": choice, "stop_sequences": ["END"]}
    models = [
        AnthropicModel(client_args={"api_key": KEY}, model_id="p", max_tokens=9, params=params),
        BedrockModel(additional_request_fields=thinking),
    ]

    @rft_handler
    def handler(payload):
        for model in models:
            tools = [tool(name="add")(lambda: "1")]
            Agent(model=wrap_model(model), tools=tools, callback_handler=None)("Hi")

    handler(service.payload())
    claude, bedrock = (each.body for each in service.model_calls)
    assert claude["thinking"] == bedrock["thinking"] == {"type": "disabled"}
    sent = [claude[name] for name in ("tool_choice", "parallel_tool_calls", "stop", "max_tokens")]
    assert sent == ["required", False, ["END"], 9]


async def over_websocket(client):
    from agents import Agent, Runner
    from agents.models.openai_responses import OpenAIResponsesWSModel

    await Runner.run(Agent("agent", model=OpenAIResponsesWSModel("prod", client)), "Hi")


UNSERVED = {
    "compact": lambda c: c.responses.compact(model="prod", input="Hi"),
    "beta compact": lambda c: c.beta.responses.compact(model="prod", input="Hi"),
    "connect": lambda c: c.responses.connect().enter(),
    "beta connect": lambda c: c.beta.responses.connect().enter(),
    "realtime": lambda c: c.realtime.connect(model="prod").enter(),
    "a copy's connect": lambda c: c.with_options(timeout=5).responses.connect().enter(),
    "the Agents SDK's websocket": over_websocket,
    "assistants": lambda c: c.beta.threads.create_and_run(assistant_id="a"),
    "batches": lambda c: c.batches.create(
        completion_window="24h", endpoint="/v1/responses", input_file_id="f"
    ),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", UNSERVED.values(), ids=UNSERVED)
async def test_a_call_that_the_policy_cannot_serve_goes_nowhere(make, service, production):
    client = wrap_client(openai.AsyncOpenAI(base_url=production.url, api_key=KEY))

    @rft_handler
    async def handler(payload):
        await make(client)

    with pytest.raises(UsageError, match=r"not supported in a rollout.*untrained"):
        await handler(service.payload())
    assert production.calls == service.model_calls == []
    assert service.reports()[0]["Cause"] == "bad_request"


def test_untrained_and_production_calls_still_go_to_the_provider(service, production):
    address = "ws://127.0.0.1:9"
    client = wrap_client(
        openai.OpenAI(base_url=production.url, websocket_base_url=address, api_key=KEY)
    )

    @rft_handler
    def handler(payload):
        copy = client.with_options(timeout=5)
        with untrained():
            copy.responses.compact(model="prod", input="Hi")
            return copy.websocket_base_url

    assert handler(service.payload()) == handler({}) == address
    assert [each.path for each in production.calls] == ["/responses/compact"] * 2


async def test_beta_responses_are_redirected(harness, production):
    client = wrap_client(openai.OpenAI(base_url=production.url, api_key=KEY))
    reply, trajectory = await run(
        harness, lambda payload: client.beta.responses.create(model="prod", input="Hi")
    )
    assert (reply.output[0].content[0].text, len(trajectory.turns)) == ("Hello.", 1)
    assert production.calls == []


# Routes that store, configure or cancel, or whose models write no text of their own.
NOT_GENERATING = re.compile(
    r"/(assistants|audio|containers|content_provenance_checks|conversations|embeddings|files|images"
    r"|moderations|skills|uploads|vaults|vector_stores|videos|webhook_endpoints|organization|projects"
    r"|fine_tuning/(jobs|checkpoints|alpha/graders/validate)|responses/input_tokens"
    r"|realtime/(transcription_sessions|translations)|agents/(environments|\w+_stores))(/.*)?"
    r"|.*/(cancel|hangup|refer|reject|pause|resume)|/(agents|evals|threads)|/threads/.*/messages|.*/\{\w+\}"
)


def test_every_route_of_the_installed_client_has_been_thought_about():
    sources = (Path(openai.__file__).parent / "resources").rglob("*.py")
    posted = re.compile(r'_post\(\s*(?:path_template\(\s*)?f?"(/[^"?]*)')
    routes = {route for path in sources for route in posted.findall(path.read_text())}
    assert len(routes) > 50
    assert not [
        r for r in routes if not (_routes.is_model_call("post", r) or NOT_GENERATING.fullmatch(r))
    ]


OVERFLOW = Error(400, "This model's maximum context length is 9 tokens.")


async def late_overflow(request):
    await asyncio.sleep(0.1)  # The stream has begun by then.
    return OVERFLOW


@pytest.fixture(params=["at once", "mid-stream"])
def overflowing(request, harness, monkeypatch):
    monkeypatch.setattr(delivery, "HEARTBEAT_SECONDS", 0.01 if "mid" in request.param else 60)
    harness.vllm.respond = late_overflow
    return harness


@pytest.mark.parametrize("api", ["anthropic", "openai"])
async def test_strands_knows_an_overflow(overflowing, api):
    from strands.models.anthropic import AnthropicModel
    from strands.models.openai import OpenAIModel
    from strands.types.exceptions import ContextWindowOverflowException

    address = {"base_url": overflowing.base_url(await overflowing.open()), "api_key": "unused"}
    claude = AnthropicModel(client_args=address, model_id="prod", max_tokens=9)
    model = claude if api == "anthropic" else OpenAIModel(client_args=address, model_id="prod")
    with pytest.raises(ContextWindowOverflowException):
        async for _ in model.stream([{"role": "user", "content": [{"text": "Hi"}]}]):
            pass


@pytest.mark.parametrize("responses", [False, True])
async def test_langchain_knows_an_overflow(overflowing, responses):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    url = overflowing.base_url(await overflowing.open())
    model = ChatOpenAI(model="prod", base_url=url, api_key="unused", use_responses_api=responses)
    with pytest.raises(ContextOverflowError):
        async for _ in model.astream("Hi"):
            pass


async def test_an_overflow_is_a_miss_whatever_litellm_makes_of_it(overflowing):
    import litellm

    from rftkit_adapters.litellm import wrap_completion

    def handler(payload):
        for _ in range(2):
            list(wrap_completion(litellm.completion)("openai/prod", user("Hi"), stream=True))

    overflowing.vllm.script("Hello.")
    live = await overflowing.open()
    with pytest.raises(openai.OpenAIError):
        await run(overflowing, handler, live)
    assert overflowing.store.rollout(live.id).failure.cause is Cause.CONTEXT_OVERFLOW


@pytest.mark.parametrize("api", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_calls_a_tool_and_gives_its_output_type(
    api, streamed, harness, caplog
):
    import agents
    import pydantic

    class Total(pydantic.BaseModel):
        total: int

    @agents.function_tool
    def add(a: int) -> int:
        """Adds one."""
        return a + 1

    def respond(request):
        last = request["messages"][-1]
        if "response_format" in request:  # vLLM would allow nothing else
            return f'{{"total": {last["content"] if last["role"] == "tool" else 0}}}'
        return "It is two." if last["role"] == "tool" else Reply(None, [call("add", a=1)])

    async def ask():
        model = getattr(agents, api)("prod", wrap_client(openai.AsyncOpenAI(api_key=KEY)))
        agent = agents.Agent("sums", model=model, tools=[add], output_type=Total)
        if not streamed:
            return (await agents.Runner.run(agent, "Hi")).final_output
        result = agents.Runner.run_streamed(agent, "Hi")
        async for _ in result.stream_events():
            pass
        return result.final_output

    harness.vllm.respond = respond
    output, trajectory = await run(harness, lambda payload: asyncio.run(ask()))
    assert (output, len(trajectory.turns)) == (Total(total=2), 2)
    assert not [record.message for record in caplog.records if record.name == "rftkit"]
