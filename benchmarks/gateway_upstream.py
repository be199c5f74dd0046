"""A model server that answers at once, with a reply of 1,000 prompt and 100 sampled tokens.

python benchmarks/gateway_upstream.py PORT
"""

import asyncio
import json
import random
import re
import sys

import uvloop

_LENGTH = re.compile(rb"content-length: *(\d+)", re.I)


def completion(seed: int) -> dict:
    rng = random.Random(seed)
    words = [f" w{rng.randrange(10_000)}" for _ in range(100)]
    entries = [
        {"token": w, "logprob": -rng.expovariate(1), "bytes": list(w.encode()), "top_logprobs": []}
        for w in words
    ]
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "".join(words)},
        "logprobs": {"content": entries},
        "finish_reason": "stop",
        "token_ids": [rng.randrange(150_000) for _ in words],
    }
    return {
        "id": f"chatcmpl-{seed}",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100},
        "prompt_token_ids": [rng.randrange(150_000) for _ in range(1000)],
    }


def response(body: dict) -> bytes:
    data = json.dumps(body).encode()
    head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    return head.encode() + b"\r\n\r\n" + data


# The same reply every time would flatter a store that keeps only what is new.
REPLIES = [response(completion(seed)) for seed in range(251)]
MODELS = response({"object": "list", "data": [{"id": "m"}]})


class Connection(asyncio.Protocol):
    served = 0

    def connection_made(self, transport):
        self.transport, self.buffer = transport, b""

    def data_received(self, data):
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if found and len(body) >= (int(length[1]) if length else 0):
            self.buffer = b""
            Connection.served += 1
            reply = REPLIES[Connection.served % len(REPLIES)]
            self.transport.write(MODELS if head.startswith(b"GET") else reply)


async def main(port: int) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Connection, "127.0.0.1", port, backlog=2048)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
