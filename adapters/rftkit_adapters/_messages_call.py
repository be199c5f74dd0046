"""Has the policy answer a call in the Messages format, for Anthropic's and AWS's clients."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import openai
from openai._models import FinalRequestOptions

from rftkit import Rollout
from rftkit_adapters import _policy, _routes, _streams
from rftkit_adapters._messages_reply import to_message
from rftkit_adapters._messages_request import to_chat
from rftkit_adapters._request_reader import Json, Refusal

# All that shapes a prompt. The rest of a request may hold credentials.
_COUNTED = (
    *("messages", "system", "tools", "tool_choice", "thinking"),
    *("output_config", "output_format", "chat_template_kwargs"),
)
# A stream that has begun has sent its status, so a later error has only its type.
_STATUSES = {"invalid_request_error": 400, "rate_limit_error": 429}


class CallFailed(Exception):
    """An error reply, for each adapter to raise as its own client would."""

    def __init__(self, status: int, error: Json, headers: Mapping[str, str] = {}) -> None:
        self.status, self.code = status, error.get("code")
        self.message = str(error.get("message") or error.get("Message") or error)
        self.field = error.get("param")
        kept = ("x-should-retry", "retry-after", "retry-after-ms")
        self.headers = {name: headers[name] for name in kept if name in headers}
        super().__init__(self.message)


@contextmanager
def refusals(rollout: Rollout) -> Iterator[None]:
    """Makes a `Refusal` a 400, which fails the rollout even if the agent catches it."""
    try:
        yield
    except Refusal as refusal:
        rollout.note_refusal(str(refusal))
        raise CallFailed(400, {"message": str(refusal), "param": refusal.field}) from None


def parse_body(body: bytes | str) -> Json:
    with suppress(ValueError, RecursionError):
        # boto3 sends half of a surrogate pair, on which OpenAI's client would fail.
        text = json.dumps(json.loads(body), ensure_ascii=False, allow_nan=False)
        if isinstance(value := json.loads(text.encode(errors="replace")), dict):
            return value
    raise Refusal("body", "it must be a JSON object.", "not valid")


@dataclass(frozen=True)
class MessagesCall:
    """A Messages request on its way to the policy. With `counts`, it only asks for a token count.

    The adapter makes up to `max_retries` more attempts. `retry` is how many its client has made.
    Both methods raise `CallFailed`, or `openai.APIConnectionError` if nothing answered.
    """

    rollout: Rollout
    body: Json
    counts: bool
    timeout: float | None
    max_retries: int = 0
    retry: str | None = None

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream")) and not self.counts

    def send(self) -> Json:
        with self._errors():
            return self._result(_policy.send(self.rollout, object, self._options()))

    async def send_async(self) -> Json:
        with self._errors():
            return self._result(await _policy.send_async(self.rollout, object, self._options()))

    def _options(self) -> FinalRequestOptions:
        route, body = "/chat/completions", to_chat(self.body)
        if self.counts:
            route, body = (
                _routes.COUNT_TOKENS,
                {k: self.body[k] for k in _COUNTED if k in self.body},
            )
        elif body.get("stream"):
            # It is read whole, but a stream's keep-alive comments hold off the time-out.
            body["stream_options"] = {"include_usage": True}
        body["model"] = self.body.get("model")
        return _policy.raw_request(route, body, self.timeout, self.max_retries, self.retry)

    def _result(self, raw: Any) -> Json:
        response = raw.http_response
        is_stream = response.headers.get("content-type", "").startswith("text/event-stream")
        try:
            reply: Json = _joined(response.text) if is_stream else response.json()
            if self.counts:
                return {"input_tokens": reply["input_tokens"]}
            message = to_message(reply)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            text = f"The rollout's endpoint sent a reply that cannot be read: {error!r}"
            raise CallFailed(502, {"message": text}) from None
        self.rollout.note_response(message["id"])
        return message

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            with refusals(self.rollout):
                yield
        except openai.APIStatusError as error:
            details = error.body if isinstance(error.body, dict) else {"message": error.message}
            raise CallFailed(error.status_code, details, error.response.headers) from error


def _joined(stream: str) -> Json:
    """The completion that a chat stream adds up to."""
    chunks = list(_streams.sse_data(stream))
    if error := next(filter(None, (chunk.get("error") for chunk in chunks)), None):
        raise CallFailed(_STATUSES.get(error.get("type"), 502), error)
    if (completion := _streams.chat(chunks)) is None:
        raise CallFailed(502, {"message": "The policy's stream ended before its reply did."})
    return completion
