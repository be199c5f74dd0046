"""What capture adds to a production call, beside the same agent without rftkit. sdk.py runs it.

The agent makes one call through OpenAI's client, with 4 KB of messages. The provider is a function,
so that no network hides the difference, and no wait leaves the writer idle time to work in.
"""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import openai

from rftkit import rft_handler
from rftkit.sdk.capture.writer import current_writer
from rftkit_adapters.openai import wrap_client

CALLS, ROUNDS = 100, 15
MESSAGES = [{"role": "system", "content": "Be brief. " * 300}]
MESSAGES += [
    {"role": role, "content": "word " * 40} for role in ["user", "assistant"] * 2 + ["user"]
]
WHOLE = {"choices": [{"message": {"content": "word " * 40}, "finish_reason": "stop"}]}
CHUNKS = [{"delta": {"content": "word "}}] * 40 + [{"delta": {}, "finish_reason": "stop"}]
STREAM = "".join(f"data: {json.dumps({'choices': [chunk]})}\n\n" for chunk in CHUNKS)


def provider(request):
    if b'"stream":true' in request.content:
        return httpx.Response(200, text=STREAM, headers={"content-type": "text/event-stream"})
    return httpx.Response(200, json=WHOLE)


def agent_on(client):
    def agent(payload):
        reply = client.chat.completions.create(model="prod", messages=MESSAGES, **payload)
        return list(reply) if payload["stream"] else reply

    return agent


def milliseconds(agent, stream, folder):
    """For one call. The time until the last is on disk counts too."""
    os.environ["RFT_CAPTURE"] = folder
    started = time.perf_counter()
    for _ in range(CALLS):
        agent({"stream": stream})
    if folder:
        current_writer().flush()
    return (time.perf_counter() - started) / CALLS * 1000


def compare():
    http = httpx.Client(transport=httpx.MockTransport(provider))
    client = openai.OpenAI(api_key="unused", base_url="http://127.0.0.1/v1", http_client=http)
    plain, ours = agent_on(client), rft_handler(agent_on(wrap_client(client)))
    print("| A production call | Without rftkit | Capture off | Capture on | Its own noise |")
    print("|---|---|---|---|---|")
    for stream in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            kinds = (plain, ""), (ours, ""), (ours, folder)
            rounds = [[milliseconds(a, stream, f) for a, f in kinds] for _ in range(ROUNDS)]
            assert len(list(Path(folder).rglob("*.json"))) == CALLS * ROUNDS
        bare = [each[0] for each in rounds]
        off, on = (statistics.median(each[n] - each[0] for each in rounds) for n in (1, 2))
        first, middle, third = statistics.quantiles(bare)
        print(
            f"| {'Streamed in 41 chunks' if stream else 'Whole'} | {middle:.2f} ms | {off:+.2f} ms "
            f"| {on:+.2f} ms | {third - first:.2f} ms |"
        )
