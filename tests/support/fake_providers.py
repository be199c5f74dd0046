"""Replies of Anthropic's API and of Bedrock, for a stand-in for production.

They are built by our own translations, and the real clients check them by parsing them. Each
streamed text comes in two pieces.
"""

import base64
import json

_EVENT_STREAM = {"Content-Type": "application/vnd.amazon.eventstream"}
_TEXTS = ("text", "thinking", "partial_json", "input")


def is_served(call):
    return "/model/" in call.path or "/v1/messages" in call.path


def reply(call, answer):
    """The body, and any headers, for a chat message."""
    from rftkit_adapters import _converse, _messages_reply

    completion = {"id": "msg_1", "model": "prod", "choices": [{"message": answer}]}
    completion["usage"] = {"prompt_tokens": 3, "completion_tokens": 1}
    message = _messages_reply.to_message(completion)
    if call.path.endswith("/converse"):
        return _converse.reply({}, message, 1), None
    if call.path.endswith("/converse-stream"):
        events = _converse.events(_converse.reply({}, message, 1))
        return _frames((kind, half) for kind, event in events for half in _halves(event))
    events = [half for event in _messages_reply.events(message) for half in _halves(event)]
    if call.path.endswith("/invoke-with-response-stream"):
        packed = (base64.b64encode(json.dumps(event).encode()).decode() for event in events)
        return _frames(("chunk", {"bytes": each}) for each in packed)
    if not call.body.get("stream"):
        return message, None
    lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return "".join(lines), {"Content-Type": "text/event-stream"}


def _frames(events):
    from rftkit_adapters._aws_replies import _frame

    return b"".join(_frame(*event) for event in events), _EVENT_STREAM


def _halves(event):
    def half(value, part):
        return {
            key: half(item, part)
            if isinstance(item, dict)
            else item[part]
            if key in _TEXTS
            else item
            for key, item in value.items()
        }

    if "delta" not in event or event.get("type") == "message_delta":
        return [event]
    return [{**event, "delta": half(event["delta"], part)} for part in (slice(2), slice(2, None))]
