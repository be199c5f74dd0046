"""One agent, a loop over two tools, written for each client as its users write it.

A builder takes production's URL and whether to stream. It gives a function from a prompt to the
final answer. `divide` always fails.
"""

import asyncio
import json
from collections import defaultdict

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from rftkit_adapters.anthropic import wrap_client as wrap_anthropic
from rftkit_adapters.openai import wrap_client as wrap_openai
from tests.adapters.callers import KEY, bedrock_client, user

SYSTEM = "Use the tools."
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
SPECS = [{"name": name, "description": f"Can {name}."} for name in ("add", "divide")]
CACHED = {"cache_control": {"type": "ephemeral"}}
CACHE_POINT = {"cachePoint": {"type": "default"}}
LOOPS = {}


def loop(builder):
    LOOPS[builder.__name__] = builder
    return builder


def run_tool(name, arguments):
    """The result, and whether it is an error."""
    return ({"sum": arguments["a"] + 1}, False) if name == "add" else ("Not by zero.", True)


def text_of(result):
    return result if isinstance(result, str) else json.dumps(result)


@loop
def openai_chat(url, stream):
    client = wrap_openai(openai.OpenAI(base_url=url, api_key=KEY))
    tools = [{"type": "function", "function": {**each, "parameters": SCHEMA}} for each in SPECS]

    def ask(**request):
        if not stream:
            return client.chat.completions.create(**request)
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    def run(prompt):
        messages = [{"role": "system", "content": SYSTEM}, *user(prompt)]
        while True:
            reply = ask(model="prod", messages=messages, tools=tools).choices[0].message
            if not reply.tool_calls:
                return reply.content
            messages.append(reply)
            for call in reply.tool_calls:
                result, failed = run_tool(call.function.name, json.loads(call.function.arguments))
                content = "Error: " * failed + text_of(result)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": content})

    return run


def _messages_loop(ask):
    """`ask` takes a Messages request, and gives the reply as a dict."""
    tools = [{**each, "input_schema": SCHEMA, **CACHED} for each in SPECS]
    system = [{"type": "text", "text": SYSTEM, **CACHED}]

    def result_of(use):
        result, failed = run_tool(use["name"], use["input"])
        fields = {"tool_use_id": use["id"], "content": text_of(result), "is_error": failed}
        return {"type": "tool_result", **fields}

    def run(prompt):
        messages = user(prompt)
        while True:
            reply = ask(max_tokens=999, system=system, messages=messages, tools=tools)
            if reply["stop_reason"] != "tool_use":
                return reply["content"][-1]["text"]
            results = [result_of(each) for each in reply["content"] if each["type"] == "tool_use"]
            messages += [{"role": "assistant", "content": reply["content"]}, *user(results)]

    return run


def _anthropic_loop(client, stream):
    def ask(**request):
        if not stream:
            return client.messages.create(model="prod", **request).to_dict()
        with client.messages.stream(model="prod", **request) as events:
            return events.get_final_message().to_dict()

    return _messages_loop(ask)


@loop
def anthropic_sync(url, stream):
    return _anthropic_loop(wrap_anthropic(anthropic.Anthropic(base_url=url, api_key=KEY)), stream)


@loop
def anthropic_bedrock(url, stream):
    return _anthropic_loop(wrap_anthropic(anthropic.AnthropicBedrock(base_url=url)), stream)


@loop
def anthropic_async(url, stream):
    client = wrap_anthropic(anthropic.AsyncAnthropic(base_url=url, api_key=KEY))

    async def ask(**request):
        if not stream:
            return await client.messages.create(model="prod", **request)
        async with client.messages.stream(model="prod", **request) as events:
            return await events.get_final_message()

    return _messages_loop(lambda **request: asyncio.run(ask(**request)).to_dict())


@loop
def invoke_model(url, stream):
    client = bedrock_client(url)

    def ask(**request):
        body = json.dumps({"anthropic_version": "bedrock-2023-05-31", **request})
        if not stream:
            return json.load(client.invoke_model(modelId="prod", body=body)["body"])
        reply, arguments = {"content": []}, defaultdict(str)
        for chunk in client.invoke_model_with_response_stream(modelId="prod", body=body)["body"]:
            event = json.loads(chunk["chunk"]["bytes"])
            if event["type"] == "content_block_start":
                reply["content"].append(event["content_block"])
            elif event["type"] == "message_delta":
                reply |= event["delta"]
            elif event["type"] == "content_block_delta":
                block, delta = reply["content"][event["index"]], event["delta"]
                if block["type"] == "tool_use":
                    arguments[event["index"]] += delta["partial_json"]
                else:
                    block[block["type"]] += delta[block["type"]]
        for index, text in arguments.items():
            reply["content"][index]["input"] = json.loads(text)
        return reply

    return _messages_loop(ask)


def joined_converse_stream(events):
    """The content and the stop reason that a stream adds up to."""
    blocks, texts, reason = {}, defaultdict(str), None
    for event in events:
        [(kind, body)] = event.items()
        index, delta = body.get("contentBlockIndex"), body.get("delta", {})
        if kind == "contentBlockStart":
            blocks[index] = body["start"]
        elif "toolUse" in delta:
            texts[index] += delta["toolUse"]["input"]
        elif "reasoningContent" in delta:
            blocks[index] = {"reasoningContent": {"reasoningText": delta["reasoningContent"]}}
        elif delta:
            blocks[index] = {"text": blocks.get(index, {}).get("text", "") + delta["text"]}
        reason = body.get("stopReason", reason)
    for index, text in texts.items():
        blocks[index]["toolUse"]["input"] = json.loads(text)
    return list(blocks.values()), reason


@loop
def converse(url, stream):
    client = bedrock_client(url)
    tools = [{"toolSpec": {**each, "inputSchema": {"json": SCHEMA}}} for each in SPECS]
    same = {
        "system": [{"text": SYSTEM}, CACHE_POINT],
        "toolConfig": {"tools": [*tools, CACHE_POINT]},
    }

    def ask(**request):
        if stream:
            return joined_converse_stream(client.converse_stream(**request)["stream"])
        reply = client.converse(**request)
        return reply["output"]["message"]["content"], reply["stopReason"]

    def result_of(use):
        result, failed = run_tool(use["name"], use["input"])
        content, status = [{"text" if failed else "json": result}], "error" if failed else "success"
        return {"toolResult": {"toolUseId": use["toolUseId"], "content": content, "status": status}}

    def run(prompt):
        messages = user([{"text": prompt}, CACHE_POINT])
        while True:
            content, reason = ask(modelId="prod", messages=messages, **same)
            if reason != "tool_use":
                return content[-1]["text"]
            results = [result_of(each["toolUse"]) for each in content if "toolUse" in each]
            messages += [{"role": "assistant", "content": content}, *user([*results, CACHE_POINT])]

    return run
