"""A scripted model server on loopback, which answers as vLLM 0.32 does.

    with FakeVllm() as vllm:
        vllm.script(Reply(tool_calls=[call("add", a=1)]), "The sum is 1.")
        runtime.set_upstream(vllm.url, None)

It runs on its own thread, so both blocking and async tests can use it. A token is one byte.
"""

import asyncio
import inspect
import json
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from aiohttp import web

END_OF_TURN = 256


@dataclass
class Reply:
    """What the model says. `edit` may damage the finished body, in place."""

    content: str | None = None
    tool_calls: list[dict] = field(default_factory=list)
    reasoning: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    gate: threading.Event | None = None
    edit: Callable[[dict], object] | None = None


@dataclass
class Error:
    status: int = 500
    message: str = "Internal server error"
    param: str | None = None
    type: str = "InternalServerError"


def call(name, raw_arguments=None, /, **arguments):
    text = json.dumps(arguments) if raw_arguments is None else raw_arguments
    function = {"name": name, "arguments": text}
    return {"id": f"chatcmpl-tool-{secrets.token_hex(8)}", "type": "function", "function": function}


def decode(token_ids):
    return bytes(token for token in token_ids if token < END_OF_TURN).decode(errors="replace")


class ThreadedServer:
    """Serves its `routes()` on loopback."""

    port = 0

    def __enter__(self):
        app = web.Application(client_max_size=1 << 30)
        app.add_routes(self.routes())
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        listener = socket.create_server(("127.0.0.1", self.port))
        self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"{self.origin}/v1"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._start(listener))
        return self

    def __exit__(self, *exception):
        if not self._loop.is_closed():
            self._run(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _run(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self, listener):
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=2048).start()


class FakeVllm(ThreadedServer):
    """Answers from its script, and then with `respond(request)`, which may be async.

    An answer is a text, a `Reply` or an `Error`. With `models`, other names get 404.
    `strict_budget` refuses a budget that runs past the window, as older versions do.
    """

    def __init__(
        self,
        respond=lambda request: "Hello.",
        *,
        window=1_000_000,
        models=None,
        native_tools=True,
        has_tokenize=True,
        strict_budget=False,
    ):
        self.respond = respond
        self.window = window
        self.models = models
        self.native_tools = native_tools
        self.has_tokenize = has_tokenize
        self.strict_budget = strict_budget
        self.requests = []
        self.headers = []
        self.replies = []
        self.abandoned = 0
        self._script = deque()

    def script(self, *answers):
        self._script.extend(answers)

    def routes(self):
        return [
            web.post("/v1/chat/completions", self._chat),
            web.post("/tokenize", self._tokenize),
            web.get("/v1/models", self._models),
        ]

    async def _models(self, request):
        names = self.models or ["base-model"]
        return web.json_response({"data": [{"id": name, "object": "model"} for name in names]})

    async def _tokenize(self, request):
        if not self.has_tokenize:
            raise web.HTTPNotFound
        tokens = self._prompt_ids(await request.json())
        return web.json_response(
            {"count": len(tokens), "max_model_len": self.window, "tokens": tokens}
        )

    async def _chat(self, request):
        body = await request.json()
        self.requests.append(body)
        self.headers.append(request.headers)
        try:
            answer = self._refusal(body) or await self._answer(body)
        except asyncio.CancelledError:
            self.abandoned += 1
            raise
        if isinstance(answer, Error):
            return error_response(answer)
        reply = self._completion(body, answer)
        if answer.edit:
            answer.edit(reply)
        self.replies.append(reply)
        return web.json_response(reply)

    async def _answer(self, body):
        answer = self._script.popleft() if self._script else self.respond(body)
        if inspect.isawaitable(answer):
            answer = await answer
        while isinstance(answer, Reply) and answer.gate and not answer.gate.is_set():
            await asyncio.sleep(0.02)
        return Reply(answer) if isinstance(answer, str) else answer

    def _refusal(self, body):
        if self.models and body["model"] not in self.models:
            message = f"The model `{body['model']}` does not exist."
            return Error(404, message, "model", "NotFoundError")
        if body.get("tools") == []:
            return _bad("`tools` must not be an empty array. (parameter=tools)", "tools")
        if body.get("tool_choice", "none") != "none" and not body.get("tools"):
            return _bad("When using `tool_choice`, `tools` must be set.", "tool_choice")
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            return _bad("`continue_final_message` needs `add_generation_prompt` to be false.")
        try:
            size = len(self._prompt_ids(body))
        except (ValueError, TypeError, KeyError) as error:
            return _bad(f"The chat template failed: {error!r}")
        limit = f"This model's maximum context length is {self.window} tokens. However, "
        if size >= self.window:
            return _bad(
                f"{limit}your prompt contains at least {self.window + 1} input tokens, which "
                "exceeds this limit even without any output tokens.",
                "input_tokens",
            )
        budget = body.get("max_tokens", 0)
        if self.strict_budget and size + budget > self.window:
            return _bad(
                f"{limit}you requested {size + budget} tokens ({size} in the messages, "
                f"{budget} in the completion)."
            )
        return None

    def _prompt_ids(self, body):
        text = json.dumps(body["tools"]) if self.native_tools and body.get("tools") else ""
        for message in body["messages"]:
            text += "<" + message["role"] + ">" + message["content"]
            for made in message.get("tool_calls", ()) if self.native_tools else ():
                function = made["function"]
                text += function["name"] + json.dumps(json.loads(function["arguments"]))
        if body.get("continue_final_message"):
            return list(text.encode())
        opening = "<assistant>" if body.get("add_generation_prompt", True) else "<end>"
        return list(f"{text}{opening}".encode())

    def _completion(self, body, reply):
        prompt_ids = self._prompt_ids(body)
        room = min(body.get("max_tokens", self.window), self.window - len(prompt_ids))
        calls = "".join(json.dumps(made["function"]) for made in reply.tool_calls)
        text = (reply.reasoning or "") + (reply.content or "") + calls
        token_ids = reply.token_ids or [*text.encode(), END_OF_TURN]
        message = {"role": "assistant", "content": reply.content, "reasoning": reply.reasoning}
        finish_reason = reply.finish_reason or ("tool_calls" if reply.tool_calls else "stop")
        if len(token_ids) > room:
            token_ids, finish_reason = token_ids[:room], "length"
            message["content"] = decode(token_ids)
        elif reply.tool_calls:
            message["tool_calls"] = reply.tool_calls
        entries = [
            {"token": str(token), "logprob": -token / 997, "bytes": [], "top_logprobs": []}
            for token in token_ids
        ]
        with_ids = body.get("return_token_ids")
        choice = {
            "index": 0,
            "message": message,
            "logprobs": {"content": entries} if body.get("logprobs") else None,
            "finish_reason": finish_reason,
            "stop_reason": None,
            "token_ids": token_ids if with_ids else None,
        }
        return {
            "id": f"chatcmpl-{secrets.token_hex(8)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": body["model"],
            "choices": [choice],
            "usage": {
                "prompt_tokens": len(prompt_ids),
                "completion_tokens": len(token_ids),
                "total_tokens": len(prompt_ids) + len(token_ids),
            },
            "prompt_token_ids": prompt_ids if with_ids else None,
        }


def error_response(error):
    fields = {"message": error.message, "type": error.type, "param": error.param}
    return web.json_response({"error": {**fields, "code": error.status}}, status=error.status)


def _bad(message, param=None):
    return Error(400, message, param, "BadRequestError")
