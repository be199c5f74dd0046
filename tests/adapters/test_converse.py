"""Converse's fields and replies, checked against botocore's model of the service."""

import json

import pytest
from botocore.eventstream import EventStream
from botocore.validate import validate_parameters

from rftkit_adapters import _converse
from rftkit_adapters._request_reader import Refusal
from tests.adapters.callers import bedrock_client, user
from tests.adapters.rollouts import in_rollout, run
from tests.adapters.tool_loops import SCHEMA, joined_converse_stream
from tests.support.fake_vllm import Reply, call

HI = {"modelId": "prod", "messages": user([{"text": "Hi"}])}
TOOLS = [{"toolSpec": {"name": "add", "inputSchema": {"json": SCHEMA}}}]


@pytest.fixture
def client(production):
    return bedrock_client(production.url, retries={"total_max_attempts": 1})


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
