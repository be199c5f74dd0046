"""One conversation as each tracing tool logs it, and the builders of such rows."""

import json

from tests.support.conversations import (
    ANSWER,
    ARGUMENTS,
    ASKED,
    CALLING,
    FUNCTION,
    MESSAGES,
    RESULT,
    SCHEMA,
    SPEC,
    SYSTEM,
    TOOLS,
)


def completion(message, ending="stop", model="big-1"):
    choice = {"message": message, "finish_reason": ending}
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    return {"model": model, "choices": [choice], "usage": usage}


def pair(history, reply, ending="stop", **fields):
    request = {"model": "big", "messages": history, "tools": TOOLS}
    return {"request": request, "response": completion(reply, ending), **fields}


def generation(history, reply, trace="t1", **fields):
    return {
        "id": f"{trace}-{len(history)}",
        "traceId": trace,
        "type": "GENERATION",
        "parentObservationId": "root",
        "startTime": f"2025-01-01T00:00:0{len(history)}Z",
        "model": "big-1",
        "usageDetails": {"input": 4, "input_cached_tokens": 6, "output": 2},
        "input": {"messages": history, "tools": TOOLS},
        "output": reply,
        **fields,
    }


def score(value, name="user-feedback", trace="t1", **fields):
    return {"traceId": trace, "name": name, "value": value, "dataType": "NUMERIC", **fields}


def span(attributes, id_="a1", **fields):
    listed = [
        {"key": key, "value": {"stringValue": v if isinstance(v, str) else json.dumps(v)}}
        for key, v in attributes.items()
    ]
    own = {"traceId": "f" * 32, "spanId": id_, "parentSpanId": "00", "attributes": listed}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [own | fields]}]}]}


def said(role, *parts):
    parts = [{"type": "text", "content": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "parts": parts}


def genai(history, reply, id_, **attributes):
    return span(
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.response.model": "big-1",
            "gen_ai.system_instructions": [{"type": "text", "content": "Be brief."}],
            "gen_ai.tool.definitions": [{"type": "function", **SPEC}],
            "gen_ai.input.messages": history,
            "gen_ai.output.messages": [reply],
        }
        | attributes,
        id_,
    )


def flattened(prefix, value):
    if not isinstance(value, dict | list):
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flattened(f"{prefix}.{key}", item).items()}


def openinference(history, reply):
    def wrapped(message):
        calls = [{"tool_call": call} for call in message.get("tool_calls", ())]
        return {"message": {**message, "tool_calls": calls}}

    llm = {
        "model_name": "big-1",
        "tools": [{"tool": {"json_schema": json.dumps(TOOLS[0])}}],
        "input_messages": list(map(wrapped, history)),
        "output_messages": [wrapped(reply)],
    }
    return span({"openinference.span.kind": "LLM"} | flattened("llm", llm), str(len(history)))


def openllmetry(history, reply):
    attributes = {"llm.request.type": "chat", "gen_ai.response.model": "big-1"}
    attributes |= flattened("gen_ai", {"prompt": history, "completion": [reply]})
    functions = [SPEC | {"parameters": json.dumps(SCHEMA)}]
    return span(attributes | flattened("llm.request.functions", functions), str(len(history)))


def invocation(request, response, id_="r1", **fields):
    return {
        "schemaType": "ModelInvocationLog",
        "timestamp": "2025-01-01T00:00:00Z",
        "requestId": id_,
        "modelId": "big-1",
        "input": {"inputBodyJson": request},
        "output": {"outputBodyJson": response},
        **fields,
    }


def converse(length, ending):
    use = {"toolUseId": "call_1", "name": "weather", "input": ARGUMENTS}
    result = {"toolUseId": "call_1", "content": [{"text": "wet"}]}
    blocks = [{"text": "Rain?"}, {"toolUse": use}, {"toolResult": result}, {"text": "Yes."}]
    messages = [
        {"role": ("user", "assistant")[n % 2], "content": [b]} for n, b in enumerate(blocks)
    ]
    spec = {"name": "weather", "description": "Now.", "inputSchema": {"json": SCHEMA}}
    request = {"system": [{"text": "Be brief."}], "toolConfig": {"tools": [{"toolSpec": spec}]}}
    response = {"output": {"message": messages[length]}, "stopReason": ending}
    return invocation(request | {"messages": messages[:length]}, response, str(length))


def responded(output, id_, **request):
    request |= {"instructions": "Be brief.", "tools": [{"type": "function", **SPEC}]}
    response = {"id": id_, "model": "big-1", "status": "completed", "output": output}
    return {"request": request, "response": response}


def as_langchain_logs_it(history, reply):
    calls = [{"name": "weather", "args": ARGUMENTS, "id": "call_1", "type": "tool_call"}]
    *history, reply = [
        each | {"tool_calls": calls} if each is CALLING else each for each in [*history, reply]
    ]
    history = [each | {"name": "weather"} if each is RESULT else each for each in history]
    return generation(history, reply, input=[*history, {"role": "tool", "content": TOOLS[0]}])


def in_a_blob_export(history, reply):
    given = generation(history, reply)
    texts = {name: json.dumps(given[name]) for name in ("input", "output")}
    fields = {"trace_id": "t1", "start_time": "2025-01-01 00:00:00.000", "type": "GENERATION"}
    return {"id": given["id"], "provided_model_name": "big-1", **fields, **texts}


def phoenix_span(history, reply):
    """As Phoenix's API gives it."""
    [own] = openinference(history, reply)["resourceSpans"][0]["scopeSpans"][0]["spans"]
    attributes = {each["key"]: each["value"]["stringValue"] for each in own["attributes"]}
    kind = attributes.pop("openinference.span.kind")
    context = {"trace_id": "t1", "span_id": own["spanId"]}
    return {"context": context, "span_kind": kind, "parent_id": "root", "attributes": attributes}


def vercel(length, ending, **reply):
    named = {"toolCallId": "call_1", "toolName": "weather"}
    output = {"type": "text", "value": "wet"}
    messages = [
        SYSTEM,
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
        {"role": "assistant", "content": [{"type": "tool-call", **named, "input": ARGUMENTS}]},
        {"role": "tool", "content": [{"type": "tool-result", **named, "output": output}]},
    ]
    tool = {"type": "function", "name": "weather", "description": "Now.", "inputSchema": SCHEMA}
    attributes = {
        "ai.operationId": "ai.generateText.doGenerate",
        "ai.prompt.messages": messages[:length],
        "ai.prompt.tools": [json.dumps(tool)],
        "ai.response.model": "big-1",
        "ai.response.finishReason": ending,
    }
    return span(attributes | {f"ai.response.{k}": v for k, v in reply.items()}, str(length))


def batched(history, reply):
    id_ = {"custom_id": str(len(history))}
    response = {"status_code": 200, "body": completion(reply)}
    return [id_ | {"body": pair(history, reply)["request"]}, id_ | {"response": response}]


def run(**fields):
    own = {"id": "r2", "trace_id": "r1", "parent_run_id": "r1", "run_type": "llm"}
    return own | {"inputs": {"messages": [ASKED]}, "outputs": completion(ANSWER)} | fields


def both(make):
    return [make(MESSAGES[:2], CALLING), make(MESSAGES[:4], ANSWER)]


PART = {"type": "tool_call", "id": "call_1", "name": "weather", "arguments": ARGUMENTS}
PARTS = [
    said("user", "Rain?"),
    said("assistant", PART),
    said("tool", {"type": "tool_call_response", "id": "call_1", "response": "wet"}),
    said("assistant", "Yes."),
]
ITEMS = [
    {"type": "function_call", "call_id": "call_1", **FUNCTION},
    {"type": "function_call_output", "call_id": "call_1", "output": "wet"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]},
]
LOGS = {
    "pairs": both(pair),
    "response beside messages": both(
        lambda history, reply: {"messages": history, "tools": TOOLS, "response": completion(reply)}
    ),
    "spend logs": both(
        lambda history, reply: {
            "call_type": "acompletion",
            "startTime": "2025-01-01 00:00:00",
            "messages": "{}",
            "proxy_server_request": json.dumps(pair(history, reply)["request"]),
            "response": json.dumps(completion(reply)),
        }
    ),
    "responses": [
        responded(ITEMS[:1], "resp_1", input="Rain?"),
        responded(ITEMS[2:], "resp_2", input=ITEMS[1:2], previous_response_id="resp_1"),
    ],
    "a gym's rollout": [
        {
            "responses_create_params": responded([], "", input=[ASKED])["request"],
            "response": responded(ITEMS, "resp_1")["response"],
        }
    ],
    "bedrock": [converse(1, "tool_use"), converse(3, "end_turn")],
    "cloudwatch": [
        {"timestamp": 1, "message": json.dumps(converse(*each))}
        for each in [(1, "tool_use"), (3, "end_turn")]
    ],
    "langfuse's trace": [{"trace": {"id": "t1"}, "observations": both(generation)}],
    "langfuse's page": [{"data": [each], "meta": {}} for each in both(generation)],
    "langfuse's blobs": both(in_a_blob_export),
    "langfuse's langchain": both(as_langchain_logs_it),
    "langfuse's responses": [
        generation([], ITEMS[:1], input={"input": [SYSTEM, ASKED], "tools": [SPEC]}),
        generation(
            [ASKED],
            [{"type": "reasoning", "summary": []}, ITEMS[2]],
            input={"input": [SYSTEM, ASKED, *ITEMS[:2]], "tools": [SPEC]},
        ),
    ],
    "chat as input": both(
        lambda history, reply: {"input": history, "tools": [SPEC], "output": completion(reply)}
    ),
    "genai": [genai(PARTS[:1], PARTS[1], "1"), genai(PARTS[:3], PARTS[3], "3")],
    "a reply logged without its calls": [
        genai(PARTS[:1], said("assistant"), "1"),
        genai(PARTS[:3], PARTS[3], "3"),
    ],
    "openinference": both(openinference),
    "phoenix's api": [{"data": [each]} for each in both(phoenix_span)],
    "vercel": [
        vercel(
            2,
            "tool-calls",
            toolCalls=[{"toolCallId": "call_1", "toolName": "weather", "input": ARGUMENTS}],
        ),
        vercel(4, "stop", text="Yes."),
    ],
    "a batch": [row for rows in both(batched) for row in rows],
    "logs insights": [
        {"results": [[{"field": "@message", "value": json.dumps(converse(*each))}]], "status": ""}
        for each in [(1, "tool_use"), (3, "end_turn")]
    ],
    "gemini's tools": both(
        lambda history, reply: generation(
            history,
            reply,
            input={"messages": history, "tools": [{"function_declarations": [SPEC]}]},
        )
    ),
    "tools beside a request": both(
        lambda history, reply: pair(history, reply, request={"messages": history}, tools=TOOLS)
    ),
    "openllmetry": both(openllmetry),
}
