"""Replies of Anthropic's API and of Bedrock, for a stand-in for production.

They are built by our own translations, and the real clients check them by parsing them. Each
streamed text comes in two pieces.
"""

import base64
import json

CUT = '{"a": "unfinis'
"""A tool call's arguments that are not JSON."""

_STAND_IN = {"for": "arguments that are cut"}
_EVENT_STREAM = {"Content-Type": "application/vnd.amazon.eventstream"}
_TEXTS = ("text", "thinking", "partial_json", "input")


def is_served(call):
    return "/model/" in call.path or "/v1/messages" in call.path


def reply(call, answer):
    """The body, and any headers, for a chat message.

    Its `ending`, if it has one, is sent as it is. With None, a stream dies before its end.
    """
    from rftkit_adapters import _converse, _messages_reply

    broken = [each for each in answer.get("tool_calls", ()) if each["function"]["arguments"] == CUT]
    if broken:  # Our translations would make it text.
        function = {**broken[0]["function"], "arguments": json.dumps(_STAND_IN)}
        answer = {**answer, "tool_calls": [{**broken[0], "function": function}]}
    completion = {"id": "msg_1", "model": "prod", "choices": [{"message": answer}]}
    completion["usage"] = {"prompt_tokens": 3, "completion_tokens": 1}
    message = _messages_reply.to_message(completion)
    message["stop_reason"] = answer.get("ending", message["stop_reason"])
    if call.path.endswith("/converse"):
        return _with_broken_call(_converse.reply({}, message, 1)), None
    if call.path.endswith("/converse-stream"):
        events = list(_converse.events(_converse.reply({}, message, 1)))
        events = events if message["stop_reason"] else events[:-2]
        return _frames((kind, half) for kind, event in events for half in _halves(event))
    events = list(_messages_reply.events(message))
    events = events if message["stop_reason"] else events[:-2]
    events = [half for event in events for half in _halves(event)]
    if call.path.endswith("/invoke-with-response-stream"):
        packed = (base64.b64encode(json.dumps(event).encode()).decode() for event in events)
        return _frames(("chunk", {"bytes": each}) for each in packed)
    if not call.body.get("stream"):
        return _with_broken_call(message), None
    return _sse(events)


def response(call, answer):
    """The same for OpenAI's Responses, whose `ending` is why the reply is incomplete."""
    from rftkit.runtime.apis import responses

    usage = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
    choice = {"message": answer, "finish_reason": "stop"}
    completion = {"id": call.reply_id, "created": 1, "model": "prod", "usage": usage}
    completion["choices"] = [choice]
    request = responses.parse({"input": "."})
    whole = responses.reply(request, completion)
    whole |= {name: call.body[name] for name in ("instructions", "tools") if name in call.body}
    if "ending" in answer:
        whole["status"] = answer["ending"] and "incomplete"
        whole["incomplete_details"] = answer["ending"] and {"reason": answer["ending"]}
    if not call.body.get("stream"):
        return whole, None
    texts = (each.decode().partition("data: ")[2] for each in responses.events(request, completion))
    *events, last = map(json.loads, texts)
    if whole["status"]:
        events.append({**last, "type": f"response.{whole['status']}", "response": whole})
    return _sse(events)


def _sse(events):
    lines = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return "".join(lines), {"Content-Type": "text/event-stream"}


def _with_broken_call(value):
    text = json.dumps(value).replace(json.dumps(_STAND_IN), json.dumps(CUT))
    return json.loads(text.replace(json.dumps(json.dumps(_STAND_IN)), json.dumps(CUT)))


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

    event = _with_broken_call(event)
    if "delta" not in event or event.get("type") == "message_delta":
        return [event]
    return [{**event, "delta": half(event["delta"], part)} for part in (slice(2), slice(2, None))]
