"""A loopback stand-in for SageMaker's Job Runtime, which also plays a production model server."""

import json
import socket
import struct
import threading
import time
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import fake_providers

JOB_ARN = "arn:aws:sagemaker:us-west-2:123456789012:job/AgentRFT/test"
SECRET = "s3cr3t-s3cr3t-s3cr3t-s3"
RESET_BEFORE, RESET_AFTER = "reset before the call counts", "reset after the call counts"


@dataclass
class Call:
    path: str
    headers: dict
    body: dict
    port: int
    raw: bytes
    reply_id: str | None = None

    @property
    def rollout_id(self):
        wire_id = self.body.get("TrajectoryId") or self.headers.get(
            "x-amzn-sagemaker-trajectory-id"
        )
        return wire_id and wire_id.partition(".")[0]


class Service(ThreadingHTTPServer):
    """`fault(call)` returns None, a reset or (status, text[, headers]). `answer` is the model.

    It gives a chat message, with perhaps an `ending`, or the `pieces` of a stream's tool calls.
    """

    request_queue_size = 512

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = []
        self.status = {}
        self.rewards = {}
        self.fault = lambda call: None
        self.answer = lambda call: {"content": "hello"}
        self.served_by = None
        self.raw_reply = None
        self.headers = {}
        self._lock = threading.Lock()
        self._tokens = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose in these tests."""

    def payload(self, name="r1", **extra):
        metadata = {"jobArn": JOB_ARN, "rolloutId": f"{name}.{SECRET}", "endpoint": self.url}
        return {"prompt": name, "metadata": metadata, **extra}

    @property
    def model_calls(self):
        return [call for call in self.calls if "TrajectoryId" not in call.body]

    def reports(self, name="r1"):
        """The feedback bodies of one rollout, without the fields that they all have."""
        common = ("JobArn", "TrajectoryId", "ClientToken")
        return [
            {key: value for key, value in call.body.items() if key not in common}
            for call in self.calls
            if "TrajectoryId" in call.body and call.rollout_id == name
        ]

    def feedback(self, call):
        """Strict: only a repeated token is harmless, and `rewards` keeps every other reward."""
        name, body = call.rollout_id, call.body
        with self._lock:
            if body["ClientToken"] in self._tokens:
                return None
            now, wanted = self.status.get(name, "pending"), body.get("Status", "reward_received")
            if now == "failed" or (now != "pending" and wanted != "reward_received"):
                wire_id = body["TrajectoryId"]
                return 400, (
                    f"Cannot transition trajectory {wire_id} to {wanted} from current status: {now}"
                )
            self._tokens.add(body["ClientToken"])
            self.status[name] = wanted
            if "Rewards" in body:
                self.rewards.setdefault(name, []).append(body["Rewards"])
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        call = Call(self.path, headers, json.loads(raw), self.client_address[1], raw)
        self.server.calls.append(call)
        fault = self.server.fault(call)
        is_feedback = "TrajectoryId" in call.body
        if is_feedback and fault in (None, RESET_AFTER):
            refusal = self.server.feedback(call)
            fault = fault or refusal
        elif fault is None and call.rollout_id in self.server.status:
            fault = 400, f"Trajectory {call.rollout_id} is not in valid status for sampling"
        if fault in (RESET_BEFORE, RESET_AFTER):
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif fault:
            status, message, *more = fault
            self._send(status, {"Message": message, "error": {"message": message}}, *more)
        elif is_feedback:
            self._send(200, {})
        else:
            self._model(call)

    def _model(self, call):
        call.reply_id = f"chatcmpl-{uuid.uuid4().hex}"
        head = {"id": call.reply_id, "created": 1, "model": call.body.get("model", "m")}
        head["model"] = self.server.served_by or head["model"]
        if self.server.raw_reply:
            return self._send(200, self.server.raw_reply)
        if fake_providers.is_served(call):
            return self._send(200, *fake_providers.reply(call, self.server.answer(call)))
        if "embeddings" in call.path:
            return self._send(200, {"data": [{"index": 0, "embedding": [0.5]}]})
        if call.path.endswith("/responses"):
            return self._send(200, *fake_providers.response(call, self.server.answer(call)))
        message = {"role": "assistant", **self.server.answer(call)}
        finish = message.pop("ending", "tool_calls" if message.get("tool_calls") else "stop")
        pieces = [{"tool_calls": [each]} for each in message.pop("pieces", ())]
        usage = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
        if not call.body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": finish}
            body = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
            return self._send(200, body)
        head["object"] = "chat.completion.chunk"
        choices = [
            {"index": 0, "delta": each, "finish_reason": None} for each in (message, *pieces)
        ]
        chunks = [{**head, "choices": [choice]} for choice in choices]
        if finish:
            chunks.append({**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
            chunks.append({**head, "choices": [], "usage": usage})
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        if finish:
            events += "data: [DONE]\n\n"
        return self._send(200, events, {"Content-Type": "text/event-stream"})

    def _send(self, status, body, headers=None):
        data = body if isinstance(body, str | bytes) else json.dumps(body)
        data = data.encode() if isinstance(data, str) else data
        self.send_response(status)
        headers = {"Content-Type": "application/json", **self.server.headers, **(headers or {})}
        for name, value in headers.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def tool_call(name, /, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": "call_1", "type": "function", "function": function}
    return {"content": None, "tool_calls": [call]}


def in_turn(*faults):
    """A `fault` that answers the first calls with these, in order."""
    remaining = list(faults)
    return lambda call: remaining.pop(0) if remaining else None


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
