"""Makes a sample into the chat completion that is recorded, and that the agent gets."""

import msgspec

from rftkit.chat import formats
from rftkit.chat.messages import is_well_formed, new_call_id, unquoted
from rftkit.records import Json
from rftkit.runtime.apis import to_chat
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.model.samples import Sample
from rftkit_adapters import _chat_parts


def assistant_message(sample: Sample, parse_calls: bool, one_call: bool = False) -> Json:
    """The reply as the agent gets it: every call in it can be run, and the rest is text.

    With `one_call`, those after the first are left out, as vLLM leaves them out.
    """
    content, calls = sample.content, list(map(unquoted, sample.tool_calls))
    if broken := [call for call in calls if not is_well_formed(call)]:
        content = formats.as_text(_chat_parts.assistant(content, broken))["content"]
    calls = [_runnable(call) for call in calls if call not in broken]
    if parse_calls and content and not calls:
        content, calls = formats.calls_in_text(content)
    content = content or (None if calls else "")
    return _chat_parts.assistant(content, calls[:1] if one_call else calls, sample.reasoning)


def completion(id_: str, sample: Sample, message: Json, started: float) -> Json:
    """The reply as a chat completion, without token data."""
    called = "tool_calls" in message and sample.finish_reason == "stop"
    finish_reason = "tool_calls" if called else sample.finish_reason
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    if isinstance(sample.stop_reason, str):
        choice["stop_reason"] = sample.stop_reason
    elif sample.stop_reason is not msgspec.UNSET:
        choice["stop_reason"] = None  # the server says that no stop text ended the reply
    read, written = sample.prompt_tokens, sample.completion_tokens
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {
        "id": id_,
        "object": "chat.completion",
        "created": int(started),
        "model": sample.request["model"],
        "choices": [choice],
        "usage": sample.usage_parts | usage,
    }


def with_asked_logprobs(response: Json, sample: Sample, request: ChatRequest) -> Json:
    if "logprobs" not in request.options:
        return response
    logprobs = msgspec.json.decode(sample.body)["choices"][0]["logprobs"]
    return {**response, "choices": [{**response["choices"][0], "logprobs": logprobs}]}


def _runnable(call: Json) -> Json:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return to_chat.tool_call(call["id"] or new_call_id(), name, arguments)
