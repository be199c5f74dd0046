"""boto3's client in a rollout: its errors, its retries, and the calls besides Converse."""

import io
import json
import threading

import boto3
import pytest
from botocore import exceptions
from botocore.response import StreamingBody

from rftkit import rft_handler, untrained
from rftkit.errors import UsageError
from rftkit.records import Cause
from rftkit.runtime.http import delivery
from rftkit_adapters.bedrock import wrap_client
from tests.adapters.callers import bedrock_client, user
from tests.adapters.rollouts import in_rollout, run
from tests.support.fake_job_runtime import RESET_BEFORE, in_turn, tool_call
from tests.support.fake_vllm import Error, Reply

HI = {"modelId": "prod", "messages": user([{"text": "Hi"}])}
CLAUDES = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": user("Hi")}


@pytest.fixture
def client(production):
    return bedrock_client(production.url, retries={"total_max_attempts": 1})


def raised_by(function, **request):
    """A handler that hides its error behind a reward, and returns it."""

    def handler(payload):
        with pytest.raises((exceptions.ClientError, exceptions.BotoCoreError)) as caught:
            function(**request)
        return {"reward": 0, "raised": caught.value}

    return handler


IMAGE = {"image": {"format": "png", "source": {"bytes": b"png"}}}
GUARDRAIL = {"guardrailIdentifier": "abc", "guardrailVersion": "1"}
PROMPT_ARN = "arn:aws:bedrock:us-west-2:123456789012:prompt/ABCDEFGHIJ"


@pytest.mark.parametrize(
    ("method", "fields", "named"),
    [
        (
            "converse",
            HI | {"messages": user([{"text": "Hi"}, IMAGE])},
            "messages[0].content[1].image",
        ),
        ("converse_stream", HI | {"guardrailConfig": GUARDRAIL}, "guardrailConfig"),
        ("converse", {"modelId": PROMPT_ARN}, "modelId"),
        ("converse", {"modelId": "prod"}, "messages"),
        ("invoke_model", {"modelId": "m", "body": json.dumps({"prompt": "Hi"})}, "body"),
        ("invoke_model", {"modelId": "m", "body": b"\xff"}, "body"),
        (
            "invoke_model",
            {"modelId": "m", "body": json.dumps(CLAUDES), **GUARDRAIL},
            "guardrailIdentifier",
        ),
    ],
)
def test_a_refusal_is_named_and_never_scored(client, service, production, method, fields, named):
    error = rft_handler(raised_by(getattr(client, method), **fields))(service.payload())["raised"]

    assert isinstance(error, client.exceptions.ValidationException)
    assert error.response["Error"]["Message"].startswith(f"`{named}` is not")
    [report] = service.reports()
    assert (report["Cause"], report["Error"]) == ("bad_request", error.response["message"])
    assert service.model_calls == production.calls == []


def test_a_refusal_that_the_agent_works_around_does_no_harm(client, service):
    @rft_handler
    def handler(payload):
        raised_by(client.converse, **HI, guardrailConfig=GUARDRAIL)(payload)
        client.converse(**HI)
        return 1

    handler(service.payload())

    assert service.rewards == {"r1": [[1.0]]}


def test_botocore_still_checks_the_parameters(client, service):
    with pytest.raises(exceptions.ParamValidationError, match="mood"):
        in_rollout(service, client.converse, **HI, mood="calm")


@pytest.mark.parametrize("method", ["converse", "converse_stream"])
@pytest.mark.parametrize(
    ("answer", "code", "words", "cause"),
    [
        (Error(429), "ThrottlingException", "answered 429", Cause.UPSTREAM_ERROR),
        (Error(500), "InternalServerException", "answered 500", Cause.UPSTREAM_ERROR),
        (
            Error(400, "This model's maximum context length is 9 tokens."),
            "ValidationException",
            "Input is too long for requested model",
            Cause.PROMPT_TOO_LONG,
        ),
    ],
)
async def test_errors_are_botocores(
    harness, client, monkeypatch, method, answer, code, words, cause
):
    monkeypatch.setattr(delivery, "HEARTBEAT_SECONDS", 0)  # A stream begins before its error.
    harness.vllm.script(answer)

    result, trajectory = await run(harness, raised_by(getattr(client, method), **HI))

    assert type(result["raised"]) is getattr(client.exceptions, code)
    assert words in str(result["raised"])
    assert trajectory.rollout.failure.cause is cause


def test_the_clients_retries_apply_and_are_marked(production, service):
    client = bedrock_client(production.url, retries={"total_max_attempts": 2})
    service.fault = in_turn(*[(503, "Busy", {"retry-after-ms": "1"})] * 2)

    with pytest.raises(client.exceptions.ServiceUnavailableException):
        in_rollout(service, client.converse, **HI)

    assert [each.headers["x-stainless-retry-count"] for each in service.model_calls] == ["0", "1"]
    assert service.reports()[0]["Cause"] == "environment_error"


async def test_the_clients_time_out_applies(harness, production):
    client = bedrock_client(production.url, retries={"total_max_attempts": 1}, read_timeout=0.05)
    harness.vllm.script(Reply("Never.", gate=threading.Event()))
    result, _ = await run(harness, raised_by(client.converse, **HI))
    assert isinstance(result["raised"], exceptions.ReadTimeoutError)


def test_a_broken_connection_raises_as_in_botocore(client, service):
    service.fault = in_turn(RESET_BEFORE)

    with pytest.raises(exceptions.EndpointConnectionError):
        in_rollout(service, client.converse, **HI)


def test_a_call_that_cannot_be_run_comes_as_text(client, service):
    [made] = tool_call("add")["tool_calls"]
    broken = made | {"function": {"name": "add", "arguments": '{"a": '}}
    service.answer = lambda call: {"content": None, "tool_calls": [broken]}

    reply = in_rollout(service, client.converse, **HI)

    assert reply["stopReason"] == "end_turn"
    assert '"arguments": {"a": ' in reply["output"]["message"]["content"][0]["text"]


def test_invoke_model_takes_a_file_and_gives_botocores_body(client, service):
    body = io.BytesIO(json.dumps(CLAUDES).encode())

    reply = in_rollout(service, client.invoke_model, modelId="us.anthropic.claude", body=body)

    assert isinstance(reply["body"], StreamingBody) and reply["contentType"] == "application/json"
    assert json.load(reply["body"])["content"] == [{"type": "text", "text": "hello"}]
    assert reply["ResponseMetadata"]["HTTPHeaders"]["x-amzn-bedrock-input-token-count"] == "3"


async def test_tokens_are_counted_by_the_policy(harness, client, production):
    forms = (
        {"converse": {"messages": HI["messages"]}},
        {"invokeModel": {"body": json.dumps(CLAUDES)}},
    )

    def handler(payload):
        counts = [client.count_tokens(modelId="prod", input=form)["inputTokens"] for form in forms]
        return {"counts": counts, "used": client.converse(**HI)["usage"]["inputTokens"]}

    result, trajectory = await run(harness, handler)

    assert result["counts"] == [result["used"]] * 2
    assert len(trajectory.turns) == 1 and production.calls == []


def test_calls_that_write_no_text_stay_with_bedrock(client, service, production):
    @rft_handler
    def handler(payload):
        client.invoke_model(modelId="amazon.titan-embed-text-v2:0", body='{"inputText": "Hi"}')
        client.apply_guardrail(**GUARDRAIL, source="INPUT", content=[{"text": {"text": "Hi"}}])
        with untrained():
            client.invoke_model(modelId="meta.llama", body='{"prompt": "Hi"}')

    handler(service.payload())

    assert len(production.calls) == 3 and service.model_calls == []


def test_wrapping_leaves_the_original_and_refuses_other_clients(service, production):
    original = boto3.client("bedrock-runtime", endpoint_url=production.url)
    wrapped = wrap_client(original)

    in_rollout(service, original.converse, **HI)

    assert len(production.calls) == 1
    assert isinstance(wrapped, type(original)) and wrap_client(wrapped) is wrapped
    for other in (boto3.client("sts", endpoint_url=production.url), "bedrock-runtime"):
        with pytest.raises(UsageError, match=r'boto3.client\("bedrock-runtime"\), not'):
            wrap_client(other)
