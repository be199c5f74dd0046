"""The shortest replies of Anthropic's API and of Bedrock, for a stand-in for production."""

import json

_EVENT_STREAM = {"Content-Type": "application/vnd.amazon.eventstream"}


def is_served(call):
    return "/model/" in call.path or "/v1/messages" in call.path


def reply(call, text):
    """The body, and any headers."""
    if call.path.endswith("/converse"):
        message = {"role": "assistant", "content": [{"text": text}]}
        return {"output": {"message": message}, "stopReason": "end_turn"}, None
    if call.path.endswith("/converse-stream"):
        from rftkit_adapters._aws_replies import _frame  # botocore checks what it encodes.

        delta = {"contentBlockIndex": 0, "delta": {"text": text}}
        return _frame("contentBlockDelta", delta), _EVENT_STREAM
    usage = {"input_tokens": 3, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "usage": usage}
    if not call.body.get("stream"):
        return {**message, "content": [{"type": "text", "text": text}]}, None
    events = [
        {"type": "message_start", "message": {**message, "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "message_stop"},
    ]
    lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return "".join(lines), {"Content-Type": "text/event-stream"}
