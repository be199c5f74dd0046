"""What capture makes of a provider's reply is the same through every adapter."""

import asyncio
import json
import typing
from contextlib import suppress
from functools import partial

import openai
import pytest

from rftkit import rft_handler
from rftkit.rollouts.outside import outside_model
from rftkit.runtime.errors import UpstreamFailure
from rftkit.sdk.capture import endings
from rftkit.sdk.capture.usage import usage_of
from rftkit.transcripts.calls import chat_calls
from rftkit_adapters.openai import wrap_client
from tests.adapters import callers
from tests.adapters.callers import BUILDERS, KEY, bedrock_client, user
from tests.adapters.test_capture import TOOLS, said
from tests.support.capturing import captured, recorded, saved
from tests.support.fake_job_runtime import tool_call
from tests.support.fake_providers import CUT

__all__ = ["captured"]

pytestmark = pytest.mark.filterwarnings("ignore:.*(Pydantic|Accessing the .model_)")


def whole_and_streamed(ask):
    return partial(ask, False), lambda prompt: asyncio.to_thread(ask, True, prompt)


def openai_responses(url):
    client = wrap_client(openai.OpenAI(base_url=url, api_key=KEY))
    return whole_and_streamed(
        lambda stream, prompt: list(client.responses.create(model="p", input=prompt, stream=stream))
    )


def invoke_model(url):
    client = bedrock_client(url)

    def ask(stream, prompt):
        body = json.dumps({"anthropic_version": "1", "messages": user(prompt)})
        send = client.invoke_model_with_response_stream if stream else client.invoke_model
        list(send(modelId="prod", body=body)["body"])

    return whole_and_streamed(ask)


def litellm_router(model, url):
    import litellm

    from rftkit_adapters.litellm import wrap_completion

    settings = {"model": model, "api_base": url, "api_key": KEY}
    router = litellm.Router([{"model_name": "prod", "litellm_params": settings}], num_retries=0)

    async def ask_async(prompt):
        chunks = await wrap_completion(router.acompletion)("prod", user(prompt), stream=True)
        return [chunk async for chunk in chunks]

    return lambda prompt: wrap_completion(router.completion)("prod", user(prompt)), ask_async


def strands_bedrock(url):
    from strands.models import BedrockModel

    models = [BedrockModel(model_id="p", endpoint_url=url, streaming=s) for s in (False, True)]
    return callers.strands_callers(models[0])[0], callers.strands_callers(models[1])[1]


def strands_anthropic(url):
    from strands.models.anthropic import AnthropicModel

    options = {"base_url": url, "api_key": KEY}
    return callers.strands_callers(AnthropicModel(client_args=options, model_id="p", max_tokens=9))


def strands_responses(url):
    from strands.models.openai_responses import OpenAIResponsesModel

    options = {"base_url": url, "api_key": KEY}
    return callers.strands_callers(OpenAIResponsesModel(client_args=options, model_id="prod"))


def langchain_responses(url):
    from langchain_openai import ChatOpenAI

    from rftkit_adapters.langchain import wrap_model

    model = wrap_model(ChatOpenAI(model="p", base_url=url, api_key=KEY, use_responses_api=True))
    return whole_and_streamed(
        lambda stream, prompt: list(model.stream(prompt)) if stream else model.invoke(prompt)
    )


MORE = (openai_responses, invoke_model, langchain_responses)
MORE += (strands_bedrock, strands_anthropic, strands_responses)
EVERY_WAY = BUILDERS | {each.__name__: each for each in MORE}
for provider in ("openai", "anthropic", "bedrock/converse"):
    EVERY_WAY[f"litellm_router_{provider}"] = partial(litellm_router, f"{provider}/prod")

# Each API's word for it, by the end of its path.
ENDINGS = {
    "cut off": ("length", "max_output_tokens", "max_tokens", "max_tokens"),
    "filtered": ("content_filter", "content_filter", "content_filtered", "refusal"),
    "unfinished": ("error", "unheard_of", "malformed_model_output", "pause_turn"),
    "dead": (None,) * 4,
}


def broken(kind, call):
    if kind == "malformed call":
        [made] = tool_call("add")["tool_calls"]
        made["function"]["arguments"] = CUT
        return {"content": "Half", "tool_calls": [made]}
    words = zip(("/completions", "/responses", "/converse", ""), ENDINGS[kind], strict=True)
    return {"content": "Half", "ending": next(word for path, word in words if path in call.path)}


def run_both(name, production, ask_each):
    """Calls `ask_each` with a function that asks for a whole reply, and then for a stream."""
    ask, ask_async = EVERY_WAY[name](production.url)
    production.headers = {"Connection": "close"}  # The clients meet several event loops.
    for each in (ask, lambda prompt: asyncio.run(ask_async(prompt))):
        rft_handler(ask_each)(each)


@pytest.mark.parametrize("kind", [*ENDINGS, "malformed call"])
@pytest.mark.parametrize("name", EVERY_WAY)
def test_a_broken_reply_is_learned_through_no_adapter(name, kind, production, captured):
    def answer(call):
        if b"Half" in call.raw:  # The agent tries to go on from it.
            return broken("cut off", call)
        return broken(kind, call) if b"Break" in call.raw else {"content": "Whole."}

    def agent(ask):
        ask("Answer.")
        with suppress(Exception):
            ask("Break.")

    production.answer = answer
    run_both(name, production, agent)

    expected = [("user", "Answer.", []), ("assistant", "Whole.", [])]
    assert [said(each) for each in saved(captured, lambda _: None)] == [expected] * 2
    reasons = [each["choices"][0]["finish_reason"] for _, each in chat_calls(recorded(captured))]
    assert [each for each in reasons if each in ("stop", "tool_calls")] == ["stop"] * 2


@pytest.mark.parametrize("name", EVERY_WAY)
def test_usage_and_the_model_that_answered_are_kept(name, production, captured):
    production.served_by = "canary"
    run_both(name, production, lambda ask: ask("Hi"))

    calls = recorded(captured)
    counts = [(c["usage"]["prompt_tokens"], c["usage"]["completion_tokens"]) for c in calls]
    assert counts == [(3, 1)] * 2
    if production.calls[0].path.partition("?")[0].endswith("/chat/completions"):
        assert [each["served_by"] for each in calls] == ["canary"] * 2


@pytest.mark.parametrize("kind", [*ENDINGS, "malformed call", "whole"])
@pytest.mark.parametrize("provider", ["openai", "anthropic", "bedrock/converse"])
async def test_a_named_teachers_reply_is_whole_only_if_its_provider_says_so(
    provider, kind, production, monkeypatch
):
    monkeypatch.setenv("PROVIDER_KEY", KEY)
    production.answer = lambda call: {"content": "Hi."} if kind == "whole" else broken(kind, call)
    teacher = outside_model(f"{provider}/big", production.url, "PROVIDER_KEY")

    ending = None
    with suppress(UpstreamFailure):  # LiteLLM raises for some endings that it does not know.
        sample = await teacher.sample({"model": "m", "messages": user("Hi")}, pytest.fail)
        ending = sample.finish_reason

    assert (ending == "stop") == (kind == "whole")
    assert (ending == "length") == (kind == "cut off")


def test_every_ending_that_an_installed_client_knows_has_been_sorted():
    import botocore.session
    from anthropic.types import StopReason
    from anthropic.types.beta import BetaStopReason
    from litellm.types.llms.openai import OpenAIChatCompletionFinishReason
    from openai.types.chat import chat_completion, chat_completion_chunk
    from openai.types.responses import ResponseStatus, response
    from strands.types.event_loop import StopReason as StrandsReason

    def words(kind):
        inner = typing.get_args(kind)
        return {kind} if isinstance(kind, str) else {w for each in inner for w in words(each)}

    bedrock = botocore.session.Session().get_service_model("bedrock-runtime")
    known = set(bedrock.shape_for("StopReason").enum).union(
        *map(words, (StopReason, BetaStopReason, ResponseStatus, StrandsReason)),
        words(OpenAIChatCompletionFinishReason),
        words(chat_completion.Choice.model_fields["finish_reason"].annotation),
        words(chat_completion_chunk.Choice.model_fields["finish_reason"].annotation),
        words(response.IncompleteDetails.model_fields["reason"].annotation),
    )

    whole = "stop tool_calls function_call completed end_turn stop_sequence tool_use eos"
    not_whole = (
        "length max_tokens max_output_tokens model_context_window_exceeded content_filter "
        "content_filtered guardrail_intervened refusal pause_turn compaction malformed_tool_use "
        "malformed_model_output malformed_function_call finish_reason_unspecified incomplete "
        "failed cancelled queued in_progress checkpoint interrupt limit_turns limit_total_tokens "
        "limit_output_tokens limit_structured_output_attempts server_timeout "
        "schema_enforcement_failed"
    )
    assert set(filter(endings.is_whole, known)) == set(whole.split())
    assert known - set(whole.split()) == set(not_whole.split())


def piece(index, id_, name, arguments):
    given = {"index": index, "id": id_, "function": {"name": name, "arguments": arguments}}
    return {key: value for key, value in given.items() if value is not None}


ONE, TWO = '{"a": 1}', '{"a": 2}'
# Each is a call of `add` with ONE, and then one of `add` or `divide` with TWO.
STREAMS = {
    "openai": lambda name: [
        *(piece(0, "x", "add", ""), piece(0, None, None, ONE)),
        *(piece(1, "y", name, ""), piece(1, None, None, TWO)),
    ],
    "interleaved": lambda name: [
        *(piece(0, "x", "add", ONE[:3]), piece(1, "y", name, TWO[:3])),
        *(piece(0, "", "", ONE[3:]), piece(1, "", "", TWO[3:])),
    ],
    "the name in each piece": lambda name: [
        *(piece(0, "x", "add", ONE[:3]), piece(0, "x", "add", ONE[3:]), piece(0, "x", "add", "")),
        *(piece(1, "y", name, TWO[:3]), piece(1, None, name, TWO[3:])),
    ],
    "the name in pieces": lambda name: [
        *(piece(0, "x", "a", ""), piece(0, None, "dd", ONE)),
        *(piece(1, "y", name[:2], ""), piece(1, None, name[2:], TWO)),
    ],
    "one index": lambda name: [piece(0, "x", "add", ONE), piece(0, "y", name, TWO)],
    "one index and id": lambda name: [piece(0, "x", "add", ONE), piece(0, "x", name, TWO)],
    "one index and no id": lambda name: [piece(0, None, "add", ONE), piece(0, None, name, TWO)],
    "no index": lambda name: [
        *(piece(None, "x", "add", ONE[:3]), piece(None, None, None, ONE[3:])),
        *(piece(None, "y", name, ""), piece(None, "y", None, TWO)),
    ],
    "an id for each piece": lambda name: [
        *(piece(0, "w", "add", ONE[:3]), piece(0, "x", "add", ONE[3:])),
        *(piece(1, "y", name, ""), piece(1, "z", None, TWO)),
    ],
    "the whole call again": lambda name: [
        *(piece(0, "x", "add", ONE[:3]), piece(0, None, None, ONE[3:]), piece(0, "x", "add", ONE)),
        piece(1, "y", name, TWO),
    ],
    "objects": lambda name: [piece(0, "x", "add", {"a": 1}), piece(1, "y", name, {"a": 2})],
}


@pytest.mark.parametrize("second", ["add", "divide"])
@pytest.mark.parametrize("style", STREAMS)
def test_tool_calls_are_joined_however_a_server_cuts_them(style, second, production, captured):
    client = wrap_client(openai.OpenAI(base_url=production.url, api_key=KEY))
    production.answer = lambda _: {"pieces": STREAMS[style](second), "ending": "tool_calls"}
    request = {"model": "prod", "messages": user("Hi"), "tools": TOOLS, "stream": True}

    rft_handler(lambda _: list(client.chat.completions.create(**request)))({})

    assert said(*saved(captured))[-1][2] == [("add", {"a": 1}), (second, {"a": 2})]


@pytest.mark.parametrize(
    "given",
    [
        {
            "prompt_tokens": 100,
            "completion_tokens": 20,
            "total_tokens": 120,
            "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        },
        {  # A server that counts reasoning only in the total
            "prompt_tokens": 100,
            "completion_tokens": 5,
            "total_tokens": 120,
            "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        },
        {
            "input_tokens": 100,
            "output_tokens": 20,
            "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        },
        {
            "input_tokens": 10,
            "output_tokens": 20,
            "cache_read_input_tokens": 60,
            "cache_creation_input_tokens": 30,
        },
        {
            "inputTokens": 10,
            "outputTokens": 20,
            "totalTokens": 120,
            "cacheReadInputTokens": 60,
            "cacheWriteInputTokens": 30,
        },
        {  # Strands, with a provider that counts as OpenAI does
            "inputTokens": 100,
            "outputTokens": 20,
            "totalTokens": 120,
            "cacheReadInputTokens": 60,
            "cacheWriteInputTokens": 30,
        },
        {
            "input_tokens": 100,
            "output_tokens": 20,
            "total_tokens": 120,
            "input_token_details": {"cache_read": 60, "cache_creation": 30},
        },
    ],
)
def test_usage_has_one_form(given):
    parts = {"cached_tokens": 60, "cache_write_tokens": 30}
    assert usage_of(given) == {"prompt_tokens": 100, "completion_tokens": 20, **parts}


@pytest.mark.parametrize("given", [None, {}, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_usage_that_was_not_counted_is_unknown(given):
    assert usage_of(given) is None
