"""Anthropic's Messages, through the translation that the adapters use."""

from collections.abc import Iterator

from rftkit.records import Json
from rftkit.runtime.apis import chat, known_fields, to_chat
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.bodies import sse_event
from rftkit.runtime.errors import ApiError
from rftkit_adapters import _messages_reply, _messages_request

FIELDS = known_fields.MESSAGES

_AS_IN_CHAT = ("model", "stream", "max_tokens", "thinking", "chat_template_kwargs")


def parse(body: Json) -> ChatRequest:
    fields = to_chat.translate(body, _messages_request.translated)
    is_prefilled = fields.pop("continue_final_message", False)
    fields.pop("add_generation_prompt", None)
    request = chat.parse({name: body.get(name) for name in _AS_IN_CHAT} | fields)
    if is_prefilled:  # Here, so that a refusal names the message and not a field of chat's.
        last = f"messages[{len(body['messages']) - 1}]"
        request.options |= to_chat.prefill_options(request.messages, request.options, last)
    return request


def reply(request: ChatRequest, completion: Json) -> Json:
    return _messages_reply.to_message(completion)


def events(request: ChatRequest, completion: Json) -> Iterator[bytes]:
    for event in _messages_reply.events(reply(request, completion)):
        yield sse_event(event, event["type"])


def error_event(error: ApiError) -> bytes:
    return sse_event(error.body, "error")
