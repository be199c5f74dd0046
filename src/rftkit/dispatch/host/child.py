"""A local worker process. It talks to the trainer over an inherited socket, a line a message.

It first sends `null` when the agent has loaded, or why it has not as a JSON string. After that it
receives `KEY PAYLOAD` to start a call and `KEY` to cancel one, and for each call it sends
`KEY REPLY`, then `KEY` when its background work, if any, has ended too.
"""

import contextlib
import json
import socket
import threading
from functools import partial
from pathlib import Path

from .calls import Calls
from .loading import LoadError, load_handler


def serve(descriptor: str, target: str, root: str) -> None:
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    lock = threading.Lock()

    def send(*words: str) -> None:
        with lock, contextlib.suppress(ConnectionError):
            channel.sendall(f"{' '.join(words)}\n".encode())

    try:
        calls = Calls(load_handler(target, Path(root)))
    except LoadError as error:
        send(json.dumps(str(error)))
        return
    send("null")
    with contextlib.suppress(ConnectionError), channel.makefile(encoding="utf-8") as lines:
        for line in lines:
            key, _, payload = line.strip().partition(" ")
            if payload:
                calls.begin(key, json.loads(payload), partial(send, key), partial(send, key))
            else:
                calls.cancel(key)
