"""A scripted solver behind an OpenAI-compatible URL. It is no model: it stands in for one.

On about 15% of orders it makes a hurried model's mistake, and takes the wrong action.
"""

import json
import random
import re
import sys
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WRONG_SHARE = 0.15
SAID = {
    "cancel": "I have cancelled it.",
    "refund": "I have refunded it.",
    "redirect": "I have redirected it.",
    "escalate": "A colleague will take this over.",
}


def action_for(status, city):
    """The desk's policy. `city` is where the customer wants the order sent, if anywhere."""
    if city:
        return "redirect" if status == "packed" else "escalate"
    return {"packed": "cancel", "delivered": "refund"}.get(status, "escalate")


def solve(messages):
    asked = " ".join(text_of(message) for message in messages if message["role"] == "user")
    calls = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
    if not (number := re.search(r"\b\d{4}\b", asked)):
        return {"content": "What is the order number?"}
    order, city = int(number[0]), re.search(r"\b(?:to|in) ([A-Z]\w+)", asked)
    if not calls:
        return call_of("get_status", order=order)
    if len(calls) > 1:
        return {"content": SAID[calls[-1]["name"]]}
    action = action_for(text_of(messages[-1]), city)
    if random.Random(order).random() < WRONG_SHARE:
        action = "refund" if action == "cancel" else "cancel"
    return call_of(action, order=order, **({"city": city[1]} if action == "redirect" else {}))


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else " ".join(part["text"] for part in content)


def call_of(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": uuid.uuid4().hex, "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(sent)
        message = {"role": "assistant", **solve(request["messages"])}
        ending = "tool_calls" if "tool_calls" in message else "stop"
        # It has no tokenizer, so it counts four characters as a token.
        read, written = len(sent) // 4, len(json.dumps(message)) // 4
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        streams = request.get("stream")
        choice = {"index": 0, "delta" if streams else "message": message, "finish_reason": ending}
        reply = {"id": "scripted", "created": 0, "model": "scripted", "choices": [choice]}
        body = json.dumps({**reply, "object": "chat.completion", "usage": usage})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {body}\n\ndata: [DONE]\n\n" if streams else body).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    with Server(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8790), Handler) as server:
        print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
        server.serve_forever()
