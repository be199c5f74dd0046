"""Every way of asking a model through an adapter, each built on its real framework.

A builder takes production's URL and gives (ask, ask_async). Both take a prompt and return the
reply's text. All set a temperature of 0.123 and a limit of 999 tokens, and hold secrets.
"""

import asyncio

import openai

from rftkit_adapters.openai import wrap_client

KEY = "production-key"
HEADERS = {"X-Gateway-Token": "production-header"}
SETTINGS = {"temperature": 0.123, "max_tokens": 999}
BUILDERS = {}


def builder(function):
    BUILDERS[function.__name__] = function
    return function


def user(prompt):
    return [{"role": "user", "content": prompt}]


def _openai_callers(client, async_client):
    def ask(prompt):
        reply = client.chat.completions.create(model="prod", messages=user(prompt), **SETTINGS)
        return reply.choices[0].message.content

    async def ask_async(prompt):
        chunks = await async_client.chat.completions.create(
            model="prod", messages=user(prompt), stream=True, **SETTINGS
        )
        return "".join([c.choices[0].delta.content or "" async for c in chunks if c.choices])

    return ask, ask_async


@builder
def openai_client(url):
    options = {"base_url": url, "api_key": KEY, "default_headers": HEADERS}
    return _openai_callers(
        wrap_client(openai.OpenAI(**options)), wrap_client(openai.AsyncOpenAI(**options))
    )


@builder
def azure_client(url):
    options = {"azure_endpoint": url, "api_key": KEY, "api_version": "production-version"}
    return _openai_callers(
        wrap_client(openai.AzureOpenAI(**options)), wrap_client(openai.AsyncAzureOpenAI(**options))
    )


@builder
def agents_sdk(url):
    from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner

    client = wrap_client(openai.AsyncOpenAI(base_url=url, api_key=KEY, default_headers=HEADERS))
    model = OpenAIChatCompletionsModel("prod", client)
    agent = Agent("shared", model=model, model_settings=ModelSettings(**SETTINGS))

    async def ask_async(prompt):
        return (await Runner.run(agent, prompt)).final_output

    return lambda prompt: asyncio.run(ask_async(prompt)), ask_async


def strands_callers(model):
    from strands import Agent

    from rftkit_adapters.strands import wrap_model

    shared = wrap_model(model)

    async def ask_async(prompt):
        return str(await Agent(model=shared, callback_handler=None).invoke_async(prompt)).strip()

    return lambda prompt: str(Agent(model=shared, callback_handler=None)(prompt)).strip(), ask_async


@builder
def strands_openai(url):
    from strands.models.openai import OpenAIModel

    options = {"base_url": url, "api_key": KEY, "default_headers": HEADERS}
    return strands_callers(OpenAIModel(client_args=options, model_id="prod", params=SETTINGS))


@builder
def strands_injected_client(url):
    from strands.models.openai import OpenAIModel

    client = openai.AsyncOpenAI(base_url=url, api_key=KEY)
    params = {**SETTINGS, "extra_headers": HEADERS}
    return strands_callers(OpenAIModel(client=client, model_id="prod", params=params))


@builder
def strands_litellm(url):
    from strands.models.litellm import LiteLLMModel

    options = {"api_base": url, "api_key": KEY, "extra_headers": HEADERS}
    return strands_callers(LiteLLMModel(options, model_id="openai/prod", params=SETTINGS))


def _chat_openai(url, **more):
    from langchain_openai import ChatOpenAI

    options = {"base_url": url, "api_key": KEY, "default_headers": HEADERS}
    return ChatOpenAI(model="prod", **options, **SETTINGS, **more)


def _langchain_callers(model):
    async def ask_async(prompt):
        return "".join([chunk.content async for chunk in model.astream(prompt)])

    return lambda prompt: model.invoke(prompt).content, ask_async


@builder
def langchain_model(url):
    from rftkit_adapters.langchain import wrap_model

    return _langchain_callers(wrap_model(_chat_openai(url)))


@builder
def langchain_http_clients(url):
    from rftkit_adapters.langchain import create_http_clients

    client, async_client = create_http_clients(headers=HEADERS)
    return _langchain_callers(_chat_openai(url, http_client=client, http_async_client=async_client))


@builder
def langgraph(url):
    from langgraph.graph import START, MessagesState, StateGraph

    from rftkit_adapters.langchain import wrap_model

    model = wrap_model(_chat_openai(url))
    steps = StateGraph(MessagesState)
    steps.add_node("model", (lambda state: state["messages"]) | model | (lambda m: {"messages": m}))
    graph = steps.add_edge(START, "model").compile()

    async def ask_async(prompt):
        return (await graph.ainvoke({"messages": prompt}))["messages"][-1].content

    return lambda prompt: graph.invoke({"messages": prompt})["messages"][-1].content, ask_async


@builder
def litellm_functions(url):
    import litellm

    from rftkit_adapters.litellm import wrap_completion

    completion, acompletion = map(wrap_completion, (litellm.completion, litellm.acompletion))
    options = {"api_base": url, "api_key": KEY, "extra_headers": HEADERS, **SETTINGS}

    def ask(prompt):
        return completion("openai/prod", user(prompt), **options).choices[0].message.content

    async def ask_async(prompt):
        chunks = await acompletion("openai/prod", user(prompt), stream=True, **options)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    return ask, ask_async


def _anthropic_callers(client, async_client, streams):
    from rftkit_adapters.anthropic import wrap_client

    client, async_client = wrap_client(client), wrap_client(async_client)
    request = {"model": "prod", "max_tokens": 999, "extra_body": {"temperature": 0.123}}

    async def ask_async(prompt):
        if not streams:
            reply = await async_client.messages.create(messages=user(prompt), **request)
            return reply.content[0].text
        async with async_client.messages.stream(messages=user(prompt), **request) as stream:
            return await stream.get_final_text()

    def ask(prompt):
        return client.messages.create(messages=user(prompt), **request).content[0].text

    return ask, ask_async


@builder
def anthropic_client(url):
    from anthropic import Anthropic, AsyncAnthropic

    options = {"base_url": url, "api_key": KEY, "default_headers": HEADERS}
    return _anthropic_callers(Anthropic(**options), AsyncAnthropic(**options), streams=True)


@builder
def anthropic_bedrock(url):
    from anthropic import AnthropicBedrock, AsyncAnthropicBedrock

    keys = {"aws_access_key": KEY, "aws_secret_key": KEY, "aws_session_token": KEY}
    options = {"base_url": url, "default_headers": HEADERS, **keys}
    clients = AnthropicBedrock(**options), AsyncAnthropicBedrock(**options)
    return _anthropic_callers(*clients, streams=False)


def bedrock_client(url, **config):
    import boto3
    from botocore.config import Config

    from rftkit_adapters.bedrock import wrap_client

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY, "aws_session_token": KEY}
    client = boto3.client("bedrock-runtime", endpoint_url=url, config=Config(**config), **keys)
    client.meta.events.register(
        "before-call", lambda params, **_: params["headers"].update(HEADERS)
    )
    return wrap_client(client)


@builder
def bedrock_converse(url):
    client = bedrock_client(url)

    def request(prompt):
        messages = [{"role": "user", "content": [{"text": prompt}]}]
        settings = {"temperature": 0.123, "maxTokens": 999}
        return {"modelId": "prod", "messages": messages, "inferenceConfig": settings}

    def ask(prompt):
        return client.converse(**request(prompt))["output"]["message"]["content"][0]["text"]

    def ask_streamed(prompt):
        events = client.converse_stream(**request(prompt))["stream"]
        deltas = (event["contentBlockDelta"] for event in events if "contentBlockDelta" in event)
        return "".join(each["delta"]["text"] for each in deltas)

    return ask, lambda prompt: asyncio.to_thread(ask_streamed, prompt)
