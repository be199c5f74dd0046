"""What is particular to Anthropic's clients."""

import json

import anthropic
import pydantic
import pytest

from rftkit import rft_handler
from rftkit.errors import UsageError
from rftkit_adapters.anthropic import wrap_client
from tests.adapters.callers import KEY, user
from tests.adapters.rollouts import in_rollout
from tests.support.fake_job_runtime import RESET_BEFORE, in_turn, tool_call

HI = {"model": "prod", "max_tokens": 9, "messages": user("Hi")}


@pytest.fixture
def client(production):
    return wrap_client(anthropic.Anthropic(base_url=production.url, api_key=KEY, max_retries=0))


def test_every_way_of_calling_is_redirected(client, service, production):
    def streamed_raw(**request):
        with client.messages.with_streaming_response.create(**request) as response:
            return response.parse()

    ways = (
        client.beta.messages.create,
        client.with_options(timeout=30).messages.create,
        lambda **request: client.with_raw_response.messages.create(**request).parse(),
        streamed_raw,
    )

    @rft_handler
    def handler(payload):
        return {"texts": [way(**HI).content[0].text for way in ways]}

    assert handler(service.payload()) == {"texts": ["hello"] * 4}
    assert production.calls == []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AnthropicBedrock", {"aws_profile": "no-such-profile", "aws_region": "us-west-2"}),
        ("AnthropicVertex", {"region": "us-east5", "project_id": "p", "access_token": KEY}),
        ("AnthropicFoundry", {"api_key": KEY}),
    ],
)
def test_a_clouds_client_needs_no_credentials_in_a_rollout(name, options, service, production):
    original = getattr(anthropic, name)(base_url=production.url, **options)
    client = wrap_client(original)

    assert in_rollout(service, client.beta.messages.create, **HI).content[0].text == "hello"
    assert isinstance(client, type(original)) and production.calls == []
    assert original.messages._client is original


def test_structured_output_is_parsed(client, service):
    class Sum(pydantic.BaseModel):
        a: int

    service.answer = lambda call: {"content": '{"a": 2}'}

    assert in_rollout(service, client.messages.parse, **HI, output_format=Sum).parsed_output.a == 2
    wanted = service.model_calls[0].body["response_format"]
    assert wanted["json_schema"]["schema"]["required"] == ["a"]


def test_the_tool_runner_runs_and_is_scored(client, service):
    @anthropic.beta_tool
    def add(a: int) -> str:
        """Adds one."""
        return str(a + 1)

    answers = iter([tool_call("add", a=1), {"content": "It is 2."}])
    service.answer = lambda call: next(answers)

    @rft_handler
    def handler(payload):
        reply = client.beta.messages.tool_runner(**HI, tools=[add]).until_done()
        return float(reply.content[0].text == "It is 2.")

    handler(service.payload())

    assert service.rewards == {"r1": [[1.0]]}
    assert [m["content"] for m in service.model_calls[1].body["messages"]] == ["Hi", "", "2"]


def test_a_copy_keeps_productions_credential_provider(production):
    def provider(**_):
        return anthropic.AccessToken(token="from-the-provider", expires_at=None)

    client = wrap_client(anthropic.Anthropic(base_url=production.url, credentials=provider))

    client.with_options(timeout=30).messages.create(**HI)

    assert production.calls[0].headers["authorization"] == "Bearer from-the-provider"


def test_a_key_that_is_replaced_later_reaches_production(production):
    options = {"api_key": "old", "middleware": [lambda request, call_next: call_next(request)]}
    client = wrap_client(anthropic.Anthropic(base_url=production.url, **options))

    client.api_key = "rotated"
    client.messages.create(**HI)

    assert "rotated" in json.dumps(production.calls[0].headers)


def test_middleware_shapes_the_prompt_but_adds_no_secret(client, service):
    def middleware(request, call_next):
        body, headers = {**request.json, "system": "Added."}, {"X-Token": "production-token"}
        return call_next(request.copy(body=body, headers=headers))

    secrets = {"extra_body": {"api_key": KEY}, "extra_query": {"key": KEY}}
    in_rollout(service, client.with_middleware(middleware).messages.create, **HI, **secrets)

    [call] = service.model_calls
    assert call.body["messages"][0] == {"role": "system", "content": "Added."}
    assert "production" not in json.dumps([call.path, call.headers, call.body])


def test_the_clients_retries_apply_and_are_marked(client, service):
    service.fault = in_turn(*[(429, "Busy", {"retry-after-ms": "1"})] * 2)

    with pytest.raises(anthropic.RateLimitError, match="Busy"):
        in_rollout(service, client.with_options(max_retries=1).messages.create, **HI)

    assert [call.headers["x-stainless-retry-count"] for call in service.model_calls] == ["0", "1"]
    assert service.reports()[0]["Cause"] == "environment_error"


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (RESET_BEFORE, anthropic.APIConnectionError),
        ((200, "No completion."), anthropic.InternalServerError),
        ((200, "No events.", {"Content-Type": "text/event-stream"}), anthropic.InternalServerError),
    ],
)
def test_a_reply_that_is_lost_or_unreadable_is_an_outage(client, service, fault, kind):
    service.fault = in_turn(fault)

    with pytest.raises(kind):
        in_rollout(service, client.messages.create, **HI)

    assert service.reports()[0]["Cause"] == "environment_error"


def test_a_batch_goes_nowhere(client, service, production):
    requests = [{"custom_id": "1", "params": HI}]

    with pytest.raises(anthropic.BadRequestError, match=r"/v1/messages/batches.*untrained"):
        in_rollout(service, client.messages.batches.create, requests=requests)

    assert service.reports()[0]["Cause"] == "bad_request"
    assert service.model_calls == production.calls == []


def test_only_anthropics_clients_are_wrapped_and_only_once(client):
    assert wrap_client(client) is client
    with pytest.raises(UsageError, match=r"Anthropic's clients.*not Messages"):
        wrap_client(client.messages)
