"""A local worker process. It talks to the trainer over an inherited socket, a line a message.

It first sends `null` when the agent has loaded, or why it has not as a JSON string. After that it
receives `KEY PAYLOAD` to start a call and `KEY` to cancel one, and for each call it sends
`KEY REPLY`, then `KEY` when its background work, if any, has ended too.
"""

import contextlib
import json
import socket
import threading
from pathlib import Path

from .agent import Agent, Execution
from .loading import LoadError, load_handler


def serve(descriptor: str, target: str, root: str, sends: str) -> None:
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    lock = threading.Lock()
    running: dict[str, Execution] = {}

    def send(*words: str) -> None:
        with lock, contextlib.suppress(ConnectionError):
            channel.sendall(f"{' '.join(words)}\n".encode())

    def begin(key: str, payload: str) -> None:
        def ended() -> None:
            del running[key]
            send(key)

        call = running[key] = Execution(
            lambda reply: send(key, reply.encode(sends == "whole")), ended
        )
        agent.start(call, json.loads(payload))

    try:
        agent = Agent(load_handler(target, Path(root)))
    except LoadError as error:
        send(json.dumps(str(error)))
        return
    send("null")
    with contextlib.suppress(ConnectionError), channel.makefile(encoding="utf-8") as lines:
        for line in lines:
            key, _, payload = line.strip().partition(" ")
            if payload:
                begin(key, payload)
            elif call := running.get(key):
                call.cancel()
