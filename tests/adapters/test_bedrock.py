"""What is particular to boto3's client."""

import io
import json
import threading

import boto3
import pytest
from botocore import exceptions
from botocore.eventstream import EventStream
from botocore.response import StreamingBody
from botocore.validate import validate_parameters

from rftkit import rft_handler, untrained
from rftkit.errors import UsageError
from rftkit.records import Cause
from rftkit.runtime import delivery
from rftkit_adapters import _converse
from rftkit_adapters._request_reader import Refusal
from rftkit_adapters.bedrock import wrap_client
from tests.adapters.callers import bedrock_client, user
from tests.adapters.rollouts import in_rollout, run
from tests.adapters.tool_loops import SCHEMA, joined_converse_stream
from tests.support.fake_job_runtime import RESET_BEFORE, in_turn, tool_call
from tests.support.fake_vllm import Error, Reply, call

HI = {"modelId": "prod", "messages": user([{"text": "Hi"}])}
TOOLS = [{"toolSpec": {"name": "add", "inputSchema": {"json": SCHEMA}}}]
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


def samples(shape, path=""):
    """(path, value) for a value of `shape` with each member set in turn, at every depth."""
    if shape.type_name == "list":
        return [(at, [value]) for at, value in samples(shape.member, path)]
    if shape.type_name != "structure" or shape.is_document_type:
        by_type = {"string": '"mark"', "boolean": True, "blob": "bWFyaw==", "map": {"mark": {}}}
        values = getattr(shape, "enum", None) or [by_type.get(shape.type_name, 7)]
        is_document = shape.type_name == "structure"
        return [(path, {"stop": "mark"} if is_document else value) for value in values]
    each = {name: samples(member, f"{path}.{name}") for name, member in shape.members.items()}
    needed = {name: each[name][0][1] for name in shape.required_members}
    found = [(at, needed | {name: value}) for name in each for at, value in each[name]]
    return found or [(path, {})]


@pytest.mark.parametrize("operation", ["Converse", "ConverseStream"])
def test_every_field_of_the_service_model_is_applied_refused_or_harmless(client, operation):
    shape = client.meta.service_model.operation_model(operation).input_shape
    refused, unknown = set(), set()
    for _, request in samples(shape):
        del request["modelId"]  # It travels in the path.
        try:
            unknown |= _converse.to_messages(request).keys()
        except Refusal as refusal:
            refused.add(refusal.field.rpartition(".")[2])

    assert refused == {*_converse._REFUSED, "type"}
    assert unknown == {
        *("messages", "system", "tools", "tool_choice", "output_config", "stop"),
        *("max_tokens", "temperature", "top_p", "stop_sequences"),
    }


async def test_replies_and_events_fit_the_service_model(harness, client):
    harness.vllm.script(*[Reply("Adding.", [call("add", a=1)], "Hm.")] * 2)
    request = {**HI, "toolConfig": {"tools": TOOLS}}

    def handler(payload):
        return {"whole": client.converse(**request), "streamed": client.converse_stream(**request)}

    result, trajectory = await run(harness, handler)

    whole, stream, model = result["whole"], result["streamed"]["stream"], client.meta.service_model
    assert whole.pop("ResponseMetadata")["HTTPStatusCode"] == 200
    validate_parameters(whole, model.shape_for("ConverseResponse"))
    assert isinstance(stream, EventStream)
    for event in (events := list(stream)):
        validate_parameters(event, model.shape_for("ConverseStreamOutput"))
    content, reason = joined_converse_stream(events)
    assert content[1:] == whole["output"]["message"]["content"][1:]
    assert content[0]["reasoningContent"]["reasoningText"]["text"] == "Hm."
    assert reason == whole["stopReason"] == "tool_use"
    turn, usage = trajectory.turns[0], whole["usage"]
    assert usage == events[-1]["metadata"]["usage"]
    assert usage["inputTokens"] == len(turn.prompt_token_ids)
    assert (
        usage["totalTokens"] - usage["inputTokens"] == usage["outputTokens"] == len(turn.token_ids)
    )


async def test_a_reply_says_why_it_ended(harness, client):
    stopped = Reply("a", edit=lambda reply: reply["choices"][0].update(stop_reason="END"))
    harness.vllm.script("Hello.", "Hello.", stopped, stopped)
    stops = {
        "inferenceConfig": {"stopSequences": ["END"]},
        "additionalModelResponseFieldPaths": ["/stop_sequence", "/usage/output_tokens", "/none"],
    }

    def handler(payload):
        requests = (HI, HI | {"inferenceConfig": {"maxTokens": 2}}, HI | stops)
        replies = [client.converse(**request) for request in requests]
        *_, stop, _ = client.converse_stream(**HI, **stops)["stream"]
        return {"replies": [*replies, stop["messageStop"]]}

    replies = (await run(harness, handler))[0]["replies"]

    reasons = [reply["stopReason"] for reply in replies]
    assert reasons == ["end_turn", "max_tokens", "stop_sequence", "stop_sequence"]
    fields = {"stop_sequence": "END", "usage": {"output_tokens": 2}}
    assert [reply["additionalModelResponseFields"] for reply in replies[2:]] == [fields] * 2
    assert harness.vllm.requests[2]["stop"] == ["END"]


SCHEMA_FORMAT = {"type": "json_schema", "structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}
ONE_CALL = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        (
            {"toolConfig": {"tools": TOOLS, "toolChoice": {"tool": {"name": "add"}}}},
            {"tool_choice": {"type": "function", "function": {"name": "add"}}},
        ),
        (
            {
                "toolConfig": {"tools": TOOLS, "toolChoice": {"any": {}}},
                "additionalModelRequestFields": ONE_CALL,
            },
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"outputConfig": {"textFormat": SCHEMA_FORMAT, "effort": "low"}},
            {
                "output_config": {"effort": "low"},
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "output", "schema": SCHEMA},
                },
            },
        ),
        (
            {"additionalModelRequestFields": {"thinking": {"type": "disabled"}, "top_k": 5}},
            {"thinking": {"type": "disabled"}, "top_k": None},
        ),
        (
            {
                "additionalModelRequestFields": {
                    "reasoningConfig": {"type": "enabled", "maxReasoningEffort": "low"},
                    "inferenceConfig": {"topK": 5},
                }
            },
            {"thinking": {"type": "enabled"}, "reasoning_effort": "low", "inferenceConfig": None},
        ),
        (
            {"messages": user([{"guardContent": {"text": {"text": "Hi"}}}, {"text": "you"}])},
            {"messages": user("Hi\nyou")},
        ),
        ({"messages": user([{"text": "Cut \ud83d"}])}, {"messages": user("Cut ?")}),
        (
            {"messages": [*HI["messages"], {"role": "assistant", "content": [{"text": "{"}]}]},
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
)
def test_applied(client, service, fields, sent, caplog):
    in_rollout(service, client.converse, **HI | fields)

    assert {name: service.model_calls[0].body.get(name) for name in sent} == sent
    assert not caplog.messages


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
