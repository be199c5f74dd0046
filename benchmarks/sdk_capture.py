"""What capture adds to a production call, beside the same agent without rftkit. sdk.py runs it.

The agent makes one call through OpenAI's client, with 4 KB of messages. The provider is a function,
which answers after 2 ms, so that no network hides the difference.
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

CALLS, ROUNDS = 25, 61
MESSAGES = [{"role": "system", "content": "Be brief. " * 300}]
MESSAGES += [
    {"role": role, "content": "word " * 40} for role in ["user", "assistant"] * 2 + ["user"]
]
WHOLE = {"choices": [{"message": {"content": "word " * 40}, "finish_reason": "stop"}]}
CHUNKS = [{"delta": {"content": "word "}}] * 40 + [{"delta": {}, "finish_reason": "stop"}]
STREAM = "".join(f"data: {json.dumps({'choices': [chunk]})}\n\n" for chunk in CHUNKS)


def provider(request):
    time.sleep(0.002)
    if b'"stream":true' in request.content:
        return httpx.Response(200, text=STREAM, headers={"content-type": "text/event-stream"})
    return httpx.Response(200, json=WHOLE)


def agent_on(client):
    def agent(payload):
        reply = client.chat.completions.create(model="prod", messages=MESSAGES, **payload)
        return list(reply) if payload["stream"] else reply

    return agent


def milliseconds(agent, stream, folder):
    """How long a call takes, and the whole process's processor time for it, writing included."""
    os.environ["RFT_CAPTURE"] = folder
    waits, started = [], time.process_time()
    for _ in range(CALLS):
        called = time.perf_counter()
        agent({"stream": stream})
        waits.append(time.perf_counter() - called)
    if folder:
        current_writer().flush()
    return statistics.fmean(waits) * 1000, (time.process_time() - started) / CALLS * 1000


def compare():
    http = httpx.Client(transport=httpx.MockTransport(provider))
    client = openai.OpenAI(api_key="unused", base_url="http://127.0.0.1/v1", http_client=http)
    plain, ours = agent_on(client), rft_handler(agent_on(wrap_client(client)))
    print("| A production call | Without rftkit | Capture off | Capture on | On, processor time |")
    print("|---|---|---|---|---|")
    for stream in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            kinds = (plain, ""), (ours, ""), (ours, folder)
            rounds = [[milliseconds(a, stream, f) for a, f in kinds] for _ in range(ROUNDS)]
            assert len(list(Path(folder).rglob("*.json"))) == CALLS * ROUNDS
        added = (
            statistics.median(each[kind][clock] - each[0][clock] for each in rounds)
            for kind, clock in ((1, 0), (2, 0), (2, 1))
        )
        bare = statistics.median(each[0][0] for each in rounds)
        name = f"Streamed in {len(CHUNKS)} chunks" if stream else "Whole"
        print(f"| {name} | {bare:.2f} ms | {' | '.join(f'{each:+.2f} ms' for each in added)} |")
